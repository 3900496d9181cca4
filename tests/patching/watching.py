"""Ways to see what a patched model really runs, and what the docs say of it."""

import contextlib
import re
import sys
from pathlib import Path
from unittest import mock

from torch.compiler import is_dynamo_compiling

from ropekit.patching import work


@contextlib.contextmanager
def kernel_calls():
    """Lists each call that a patched model completes in ropekit: "plain" or "norm", with "projected " in front."""
    calls, run, project = [], work.run, work.project

    def note(prefix, settings):
        if not is_dynamo_compiling():  # A list that grows would recompile.
            calls.append(prefix + ("norm" if settings.norm else "plain"))

    def counted_run(describe, settings, tensors):
        results = run(describe, settings, tensors)
        note("", settings)
        return results

    def counted_project(*arguments):
        results = project(*arguments)
        note("projected ", arguments[5])
        return results

    with mock.patch.multiple(work, run=counted_run, project=counted_project):
        yield calls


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
