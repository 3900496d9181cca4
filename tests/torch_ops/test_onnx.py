"""Models that use `Rope`, `rotate` or `patch` export with both exporters, and match in ONNX Runtime at other sizes."""

import pytest
import torch
from stored.subjects import apply_rotary_pos_emb
from torch import nn

import ropekit
from ropekit import QKNorm, Rope, scaling
from ropekit.compat import vllm

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

pytestmark = pytest.mark.filterwarnings("error::ropekit.SlowPathWarning")
both_exporters = pytest.mark.parametrize("dynamo", [False, True])


def assert_exports(model, inputs_of, dynamo, folder):
    """`inputs_of(tokens)` gives tensors whose axis 1 counts tokens, if it has that size."""
    example, other = inputs_of(5), inputs_of(11)
    names, path = [f"input{index}" for index in range(len(example))], folder / "model.onnx"
    varying = [a.shape != b.shape for a, b in zip(example, other, strict=True)]
    if dynamo:
        sizes = {"dynamic_shapes": [{1: torch.export.Dim.DYNAMIC} if each else None for each in varying]}
    else:
        sizes = {"dynamic_axes": {name: {1: "tokens"} for name, each in zip(names, varying, strict=True) if each}}
    torch.onnx.export(model.eval(), example, path, dynamo=dynamo, input_names=names, verbose=False, **sizes)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    results = session.run(None, {name: x.numpy() for name, x in zip(names, other, strict=True)})
    expected = model(*other)
    expected = expected if isinstance(expected, tuple) else (expected,)
    torch.testing.assert_close(tuple(map(torch.from_numpy, results)), expected, rtol=1e-4, atol=1e-4)


def heads(tokens):
    return torch.randn(2, tokens, 3, 16), torch.randn(2, tokens, 1, 16)


class WithRope(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(16))
        self.plain, self.yarn = Rope(16), Rope(16, scaling=scaling.Yarn(4.0, 64), rotary_dim=8, pairing="interleaved")
        self.axial = Rope(16, axes=[0] * 4 + [1] * 4)

    def forward(self, q, k, positions):
        return (
            *self.plain(q, k, positions),
            self.yarn(q, None, positions, norm=QKNorm(self.weight, None, weight_offset=1.0))[0],
            self.axial(q, None, torch.stack([positions, positions // 3]))[0],
            *self.plain.cos_sin(positions / 7),
        )


class WithRotate(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.table = nn.Parameter(torch.rand(48)), nn.Parameter(torch.randn(2, 50, 8))

    def forward(self, q, k, cos, positions):
        norm = QKNorm(self.weight, None, subtract_mean=True, q_bias=self.weight, across_heads=True)
        return (
            *ropekit.rotate(q, k, cos, cos.sin(), rounding="stepwise"),
            ropekit.rotate(None, k.transpose(1, 2), *self.table, positions, head_axis=1, inverse=True)[1],
            ropekit.rotate(q, None, cos[..., :4], cos[..., 4:8], rotary_dim=8, rotary_start=8, norm=norm)[0],
            ropekit.rotate(q, None, q.cos(), q.sin(), norm=QKNorm(None, None, after_rotation=True))[0],
        )


class Writing(nn.Module):
    def forward(self, q, k, cos):
        q, k, out = q * 2, k * 2, torch.empty_like(q)
        ropekit.rotate(q, k, cos, cos.sin(), inplace=True)
        ropekit.rotate(q, None, cos, cos.sin(), out=(out, None))
        cache, slots = k.new_zeros(30, 1, 16), torch.arange(2 * k.shape[1]).view(2, -1) + 3
        ropekit.rotate(None, k, cos, cos.sin(), store=ropekit.Store(k_cache=cache, slots=slots))
        return q, k, out, cache


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.norm = *(nn.Linear(16, 16) for _ in "qkv"), nn.LayerNorm(8)

    def forward(self, x, cos, sin):
        q = self.norm(self.q(x).view(2, -1, 2, 8)).transpose(1, 2)
        k = self.norm(self.k(x).view(2, -1, 2, 8)).transpose(1, 2)
        v = self.v(x)
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return q, k, v


@both_exporters
def test_rope(dynamo, tmp_path):
    assert_exports(WithRope(), lambda n: (*heads(n), torch.randint(100_000, (2, n))), dynamo, tmp_path)


@both_exporters
def test_rotate(dynamo, tmp_path):
    assert_exports(
        WithRotate(), lambda n: (*heads(n), torch.randn(2, n, 16), torch.randint(50, (2, n))), dynamo, tmp_path
    )


@both_exporters
def test_calls_that_write(dynamo, tmp_path):
    assert_exports(Writing(), lambda n: (*heads(n), torch.randn(2, n, 16)), dynamo, tmp_path)


def test_a_write_to_a_view_that_an_adapter_takes_is_never_lost(tmp_path):
    class Flat(nn.Module):
        def forward(self, x, positions):
            q, k = x[0] * 2, x[1] * 2
            vllm.rotary_embedding(positions[0], q, k, 16, torch.arange(800.0).view(50, 16).sin(), True)
            return q, k

    with pytest.raises(RuntimeError, match="dynamo=True"):
        assert_exports(Flat(), lambda n: (torch.randn(2, n, 32), torch.randint(50, (1, n))), False, tmp_path)


@both_exporters
def test_patch(dynamo, tmp_path):
    model = Attention()
    assert ropekit.patch(model, fuse_projection=True).projected
    assert_exports(model, lambda n: (torch.randn(2, n, 16), *torch.randn(2, 2, n, 8)), dynamo, tmp_path)
