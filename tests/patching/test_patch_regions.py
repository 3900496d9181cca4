"""A norm joins its rotation across views and casts, and never across a write to what it reads."""

import copy
import functools
import importlib.util
import sys
import textwrap

import pytest
import torch
from torch import nn
from watching import LAUNCH, compiled_graphs, entries, kernel_calls

import ropekit

pytestmark = pytest.mark.filterwarnings("error::ropekit.SlowPathWarning")

SOURCE = """
import torch
import torch.nn.functional as F
from torch import nn

def apply_rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin

def overwrite(x):
    x.zero_()

class Attention(nn.Module):
    def forward(self, x, y, cos, sin, flag=True):
{}
"""


@pytest.fixture
def build(tmp_path, monkeypatch):
    """A module with this forward, and a patched copy. x and y are [2, 5, 3, 16], and the tables [5, 1, 16]."""

    def built(body, **children):
        (path := tmp_path / "attention.py").write_text(SOURCE.format(textwrap.indent(body, " " * 8)))
        spec = importlib.util.spec_from_file_location(tmp_path.name, path)
        spec.loader.exec_module(source := importlib.util.module_from_spec(spec))
        monkeypatch.setitem(sys.modules, spec.name, source)
        stock = source.Attention()
        for name, child in ({"q_norm": nn.RMSNorm(16), "k_norm": nn.RMSNorm(16)} | children).items():
            setattr(stock, name, child)
        for parameter in stock.requires_grad_(False).parameters():
            parameter.uniform_(0.5, 1.5)
        patched = copy.deepcopy(stock)
        return stock, patched, ropekit.patch(patched)

    return built


def compare(stock, patched, dtype=torch.float32, **options):
    """The kinds of launch, once results and inputs have proved to end up equal."""
    given = [*torch.randn(2, 2, 5, 3, 16, dtype=dtype), *torch.randn(2, 5, 1, 16, dtype=dtype)]
    with torch.inference_mode(), kernel_calls() as calls:  # There not even a version counter shows a write.
        ours, theirs = ((each(*(own := [x.clone() for x in given]), **options), own) for each in (patched, stock))
    tolerance = 1e-5 if dtype == torch.float32 else 0.05
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, check_stride=True)
    return calls


NORMS, ROTATIONS = (
    "q = self.q_norm(x)\nk = self.k_norm(y)\n",
    "q = apply_rope(q, cos, sin)\nk = apply_rope(k, cos, sin)\n",
)
WRITES = [
    "x.sigmoid_()",
    "x *= 2",
    "x[:, 0] = 1",
    "x.data = x + 1",
    "torch.cos(y, out=x)",
    "F.relu(x, True)",
    "overwrite(y)",
    "alias = x.view(-1)\nalias.add_(1)",
    "size = x.zero_().shape",
    "[each.mul_(2) for each in (x, y)]",
    "for each in (x, y):\n    each += 1",
    "with torch.no_grad():\n    x.add_(1)",
    "def later():\n    x.add_(1)\nlater()",
    "if x.add_(1).ndim:\n    pass",
    "self.q_norm.weight.mul_(2)",
    "self.k_norm.eps = 9.0",
    "self.q_norm.bfloat16()\nself.q_norm.float()",
    "cos.mul_(2)",
]


@pytest.mark.parametrize("write", WRITES)
def test_no_norm_is_fused_across_a_write(build, write):
    stock, patched, report = build(f"{NORMS}{write}\n{ROTATIONS}return q, k")
    assert compare(stock, patched) == ["plain"] and not report.fused
    assert "a norm runs apart, since `" in report.unfused[""], report


@pytest.mark.parametrize("write", WRITES)
def test_a_write_after_the_rotation_leaves_it_fused(build, write):
    stock, patched, report = build(f"{NORMS}{ROTATIONS}{write}\nreturn q, k")
    assert compare(stock, patched) == ["norm"] and report.fused


def test_a_write_on_one_path_leaves_the_others_fused(build):
    stock, patched, report = build(f"{NORMS}if flag:\n    x.add_(1)\n{ROTATIONS}return q, k")
    assert report.fused and compare(stock, patched, flag=False) == ["norm"]
    with pytest.warns(ropekit.SlowPathWarning, match="a branch that could not be traced"):
        assert compare(stock, patched, flag=True) == ["plain"]


@pytest.mark.parametrize("rotates", [True, False])
@pytest.mark.parametrize("kind", ["module", "hook", "identity", "norm"])
def test_a_norm_goes_past_a_submodule_with_copies_of_what_it_reads(build, kind, rotates):
    others = {"module": nn.ReLU(True), "hook": nn.Linear(16, 16), "identity": nn.Identity(), "norm": nn.RMSNorm(16)}
    rotations = textwrap.indent(ROTATIONS, "    ")
    stock, patched, report = build(
        f"{NORMS}v = self.other(sin)\nif flag:\n{rotations}return q, k, v", other=others[kind]
    )

    def overwrite(model, _, given):
        given[0].add_(1), model.k_norm.weight.mul_(2)

    for model in (stock, patched) if kind != "module" else ():  # Only after the patch.
        model.other.register_forward_pre_hook(functools.partial(overwrite, model))
    assert report.fused and compare(stock, patched, flag=rotates) == ["norm"] * rotates


@pytest.mark.parametrize(
    "ending, launches",
    [
        ("rotated = apply_rope(q, cos, sin)\nreturn rotated, q", ["plain"]),
        ("alias = q\nq = apply_rope(q, cos, sin)\nreturn q, alias", ["plain"]),
        ("alias = q.view(-1)\nalias.zero_()\nreturn apply_rope(q, cos, sin)", ["plain"]),
        ("return apply_rope(q, cos, sin), apply_rope(q, sin, cos)", ["plain"] * 2),
        ("return [apply_rope(q, each, sin) for each in (cos, sin)]", ["plain"] * 2),
        ("other, q = q, k\nreturn apply_rope(other, cos, sin), apply_rope(q, cos, sin)", ["norm"]),
        ("q = apply_rope(q, cos, sin)\nq.unsqueeze_(0)\nreturn q, q.shape, q.size(0), q.ndim", ["norm"]),
        (
            "new = apply_rope(q, cos, sin).flatten(2)\nreturn new, q.shape, q.dtype.itemsize, q.device.type == 'cpu'",
            ["plain"],
        ),
        ("q = apply_rope(q, cos, sin)\nq = apply_rope(q, cos, sin)\nreturn q", ["norm", "plain"]),
        ("q = self.k_norm(q)\nq = apply_rope(q, cos, sin)\nreturn q", ["norm"]),
        ("q = apply_rope(q, cos, sin) if flag else q\nreturn q, x.type_as(q), [q for _ in 'ab']", ["norm"]),
    ],
)
def test_other_uses_of_a_value_get_what_they_would_have(build, ending, launches):
    stock, patched, _ = build(NORMS + ending)
    assert compare(stock, patched) == launches


def test_a_closure_that_outlives_the_forward_holds_a_finished_value(build):
    stock, patched, _ = build(f"{NORMS}if flag:\n    q = apply_rope(q, cos, sin)\nreturn lambda: q")
    x, y, cos = torch.randn(3, 2, 5, 3, 16)
    ours, theirs = (model(x, y, cos, cos, flag=False) for model in (patched, stock))
    x.zero_()
    assert torch.equal(ours(), theirs())


@pytest.mark.parametrize(
    "before, norm, after",
    [
        ("x", nn.RMSNorm(16), ".permute(0, 2, 1, 3).swapaxes(1, 2).contiguous()"),
        ("x.transpose(1, 2)", nn.LayerNorm(16), ".transpose(1, 2)"),
        ("x.flatten(0, 1)", nn.RMSNorm(16, elementwise_affine=False), ".unsqueeze(0).squeeze(0).view([2, 5, -1, 16])"),
        ("x.flatten(2)", nn.RMSNorm(48, eps=0.5), ".unflatten(-1, (3, -1))"),
        ("x.flatten(2)", nn.LayerNorm(48, bias=False), ".reshape(*x.shape).to(x.device, dtype=x.dtype)"),
        ("x.float()", nn.LayerNorm(16, elementwise_affine=False), ".type_as(x)"),
        ("x", nn.RMSNorm(16), ".float().flatten(2).view(x.shape).to(y)"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_views_and_casts_lie_between_a_norm_and_its_rotation(build, before, norm, after, dtype):
    stock, patched, report = build(f"q = self.q_norm({before}){after}\nreturn apply_rope(q, cos, sin)", q_norm=norm)
    with entries(type(norm).forward) as runs:
        assert compare(stock.to(dtype), patched.to(dtype), dtype) == ["norm"]
    assert report.fused and runs == [stock.q_norm]


def test_a_view_that_mixes_up_the_norms_values_runs_it_and_warns(build):
    body = "q = self.q_norm(x.flatten(1).view(2, -1, 24)).view(x.shape)\nreturn apply_rope(q, cos, sin)"
    stock, patched, _ = build(body, q_norm=nn.RMSNorm(24))
    with pytest.warns(ropekit.SlowPathWarning, match="a norm whose axes"):
        assert compare(stock, patched) == ["plain"]


@pytest.mark.parametrize(
    "between, norm, fused",
    [("", nn.RMSNorm(16), True), (".transpose(1, 2)", nn.RMSNorm(16), True), ("", nn.LayerNorm(16), False)],
)
def test_a_norm_after_the_rotation(build, between, norm, fused):
    body = f"q, k = x, y\n{ROTATIONS}q = self.q_norm(q{between})\nk = self.k_norm(k{between})\nreturn q, k"
    stock, patched, report = build(body, q_norm=norm, k_norm=copy.deepcopy(norm))
    assert compare(stock, patched) == ["norm" if fused else "plain"] and bool(report.fused) == fused


@pytest.mark.parametrize("dynamic", [False, True])
def test_all_of_it_compiles_into_one_graph(build, dynamic):
    body = "q = self.q_norm(x.flatten(2)).view(x.shape).transpose(0, 1).to(y.dtype).transpose(0, 1)\n"
    body += (
        f"k = self.k_norm(y.flatten(2)).unflatten(2, (-1, 16))\nv = self.act(sin)\n{ROTATIONS}return q, k.flatten(2), v"
    )
    stock, patched, _ = build(body, q_norm=nn.LayerNorm(48), k_norm=nn.LayerNorm(48), act=nn.ReLU(True))
    backend, graphs = compiled_graphs()
    compiled = torch.compile(patched, backend=backend, fullgraph=True, dynamic=dynamic)
    for length in (5, 7, 9)[: 1 + 2 * dynamic]:
        given = [*torch.randn(2, 2, length, 3, 16), *torch.randn(2, length, 1, 16)]
        given = [x.clone() for x in given]
        with ropekit.use_backend("cpu"):
            torch.testing.assert_close(compiled(*[x.clone() for x in given]), stock(*given), rtol=1e-4, atol=1e-4)
    assert len(graphs) == 1 and graphs[0].count(LAUNCH) == 1 and "layer_norm" not in str(graphs)


def test_a_graph_break_between_norm_and_rotation(build):
    body = f"{NORMS}q = q.transpose(0, 1)\nv = self.act(x)\nq = q.transpose(0, 1)\n{ROTATIONS}return q, k, v"
    stock, patched, _ = build(body, act=nn.ReLU(True))
    patched.act.forward = torch.compiler.disable(patched.act.forward)
    given = [x.clone() for x in (*torch.randn(2, 2, 5, 3, 16), *torch.randn(2, 5, 1, 16))]
    torch.compiler.reset()
    compiled = torch.compile(patched, backend="eager", dynamic=True)
    torch.testing.assert_close(compiled(*[x.clone() for x in given]), stock(*given))


def test_a_region_starts_after_a_generator_is_unpacked(build):
    stock, patched, report = build(
        "tables = (each[-5:] for each in [cos, sin][: 2 if flag else None])\n"
        "overwrite(y)\n"
        "x = self.q_norm(x)\n"
        "cos, sin = tables\n"
        "return apply_rope(x, cos, sin)"
    )
    assert compare(stock, patched) == ["plain"] and not report.fused
