"""Ways to see what a patched model really runs, and what the docs say of it."""

import contextlib
import re
import sys
from pathlib import Path
from unittest import mock

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

import ropekit
from ropekit.patching import launches, projections

LAUNCH = "ropekit.rotate_into.default"


@contextlib.contextmanager
def kernel_calls():
    """Lists each call that a patched model completes in ropekit: "plain" or "norm", after "projected " or "joined "."""
    calls = []

    def counting(function, prefix_of, settings_of):
        def counted(*arguments):
            results = function(*arguments)
            calls.append(prefix_of(arguments) + ("norm" if settings_of(arguments).options.has_norm() else "plain"))
            return results

        return counted

    project = counting(
        projections.project, lambda given: "joined " if given[7] else "projected ", lambda given: given[5][0].rotation
    )
    with (
        mock.patch.object(launches, "run", counting(launches.run, lambda _: "", lambda given: given[1][0])),
        mock.patch.object(projections, "project", project),
    ):
        yield calls


@contextlib.contextmanager
def always_projecting():
    """As on a card that has the projection kernel, in any dtype. Only the reference takes them all."""
    with mock.patch.object(projections, "token_limit", return_value=10**6), ropekit.use_backend("torch"):
        yield


def compiled_graphs():
    """A backend for torch.compile, and the operators of each graph as AOTAutograd passes it on.

    A launch is listed as LAUNCH if a kernel was picked. Otherwise it becomes plain operators on a CPU.
    """
    graphs = []

    def note(graph, _):
        graphs.append(
            [str(node.args[0] if "auto_func" in str(node.target) else node.target) for node in graph.graph.nodes]
        )
        return make_boxed_func(graph)

    torch.compiler.reset()
    return aot_autograd(fw_compiler=note), graphs


@contextlib.contextmanager
def entries(*functions):
    """Lists the first argument of each call of these Python functions."""
    found, codes, before = [], {function.__code__ for function in functions}, sys.getprofile()

    def hook(frame, event, _):
        if event == "call" and frame.f_code in codes:
            found.append(frame.f_locals[frame.f_code.co_varnames[0]])

    sys.setprofile(hook)
    try:
        yield found
    finally:
        sys.setprofile(before)


def stated_counts(page, version):
    """The numbers in the row of a page's table that starts with this version, or None."""
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    row = re.search(rf"^\| {re.escape(version)} \|(.*)\|$", text, re.M)
    return row and [int(cell) for cell in row[1].split("|")]
