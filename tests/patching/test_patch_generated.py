"""Generated attention modules: each fuses, and with one small change of meaning it still behaves as the stock one."""

import contextlib
import random
import runpy
import warnings

import pytest
import torch
from watching import kernel_calls

import ropekit

MODULE = """
import torch
import torch.nn.functional as F
from torch import nn

EVENTS = []

class Scaler(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.rand({width}) + 0.5), nn.Parameter(torch.randn({width}))
        self.eps, self.calls = {eps}, 0

    def forward(self, x):
        {before_norm}
        {norm}

def spin(x, cos, sin):
    {before_rotation}
    {rotation}
    return y

def spin_start(x, cos, sin):
    return torch.cat((spin(x[..., :{span}], cos, sin), x[..., {span}:]), dim=-1)

def spin_end(x, cos, sin):
    kept, x = x.split([{width} - {span}, {span}], -1)
    return torch.cat([kept, spin(x, cos, sin)], 3)

class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.to_q, self.to_k = nn.Linear(12, {q_heads} * {width}), nn.Linear(12, {k_heads} * {width})
        self.first, self.second = Scaler(), Scaler()

    def forward(self, x, cos, sin):
        batch, tokens, _ = x.shape
        q = self.to_q(x).view(batch, tokens, -1, {width})
        k = self.to_k(x).unflatten(2, ({k_heads}, {width}))
        {layout}
        {between}
        q, k = {spin}(q, cos, sin), {spin}(k, cos, sin)
        EVENTS.append(q.shape[1])
        return q, k
"""

SQUARES = ["y.pow(2)", "(y * y)", "torch.square(y)", "(y ** 2)"]
MEANS = ["{}.mean(-1, keepdim=True)", "torch.mean({}, dim=-1, keepdim=True)", "{}.mean(3, True)"]
DIVISIONS = ["y * torch.rsqrt({} + self.eps)", "y / (self.eps + {}).sqrt()", "({} + self.eps) ** -0.5 * y"]
WEIGHTS = [
    "y.to(x.dtype)",
    "self.weight * y.type_as(x)",
    "y * (1.0 + self.weight.float())",
    "y * self.weight + self.bias",
]
LIBRARY_NORMS = [
    "F.rms_norm(x, (x.shape[-1],), self.weight, self.eps)",
    "F.layer_norm(x, x.shape[-1:], self.weight, self.bias, eps=self.eps)",
]
ELEMENTS = "cos, sin = torch.cat((cos, cos), -1), torch.cat((sin, sin), -1); "
NEIGHBOURS = "cos, sin = cos.repeat_interleave(2, dim=-1), sin.repeat_interleave(2, dim=-1); "
ROTATIONS = [
    ELEMENTS + "half = x.size(-1) // 2; y = x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin",
    ELEMENTS + "a, b = x.chunk(2, -1); y = torch.addcmul(cos * x, torch.cat((-b, a), -1), sin)",
    NEIGHBOURS + "y = x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin",
    "a, b = x.chunk(2, -1); y = torch.cat((a * cos - b * sin, b * cos + a * sin), -1)",
    "a, b = x.unflatten(-1, (-1, 2)).unbind(-1); "
    "y = torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(3)",
    "a, b = x[..., ::2], x[..., 1::2]; y = torch.empty_like(x); "
    "y[..., ::2] = a * cos - b * sin; y[..., 1::2] = b * cos + a * sin",
    "y = x * torch.cat((cos, cos), -1) + x.roll(x.shape[-1] // 2, -1) * torch.cat((-sin, sin), -1)",
    "z = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2)); "
    "y = torch.view_as_real(z * torch.complex(cos, sin)).flatten(3)",
]
LAYOUTS = [
    "q, k = self.first(q).transpose(1, 2), self.second(k).transpose(1, 2)",
    "q, k = [t.permute(0, 2, 1, 3) for t in (q, k)]; q = self.first(q); k = self.second(k)",
    "q, k = self.first(q), self.second(k); cos, sin = cos[:, None], sin.unsqueeze(1)",
]

# A statement for one of the module's empty places, or a replacement in the text of a part.
ON_X = [
    "x = x.clamp(-1, 1)",
    "x = x + x.detach()",
    "x = F.dropout(x, 0.2, torch.is_grad_enabled())",
    "EVENTS.append(x.abs().max().item())",
    "x = x * 2 if x.numel() > 500 else x",
    "x = x.flip(0)",
    "x = x.roll(1, 2)",
    "x = x.flip(-1)",
    "x = x.bfloat16().float()",
    "x = -x if x.sum() > 0 else x",
]
STATEMENTS = [
    *[("before_norm", each) for each in (*ON_X, "self.calls += 1; EVENTS.append(self.calls)", "x.mul_(1e-3)")],
    *[("before_rotation", each) for each in (*ON_X, "cos = cos.detach()", "sin = -sin", "cos, sin = sin, cos")],
    *[("between", each) for each in ("q = q * 0.5", "k.add_(1)", "k = k.detach()", "EVENTS.append(k.sum().item())")],
]
REPLACEMENTS = [
    ("norm", "self.eps", "0.3"),
    ("norm", "+ self.eps", "+ self.weight"),
    ("norm", "self.weight", "self.weight.detach()"),
    ("norm", "self.weight", "self.weight.flip(0)"),
    ("norm", "-1, keepdim", "1, keepdim"),
    ("norm", "(3, True)", "(2, True)"),
    ("norm", "mean", "sum"),
    ("norm", "2)", "4)"),
    ("norm", "-0.5", "-0.25"),
    ("norm", "rsqrt", "sqrt"),
    ("norm", "1.0 +", "1.0 -"),
    ("norm", "+ self.bias", "- self.bias"),
    ("norm", "x.shape[-1:], self.weight, self.bias", "x.shape[-2:]"),
    ("rotation", "(-", "("),
    ("rotation", "cos - b", "cos + b"),
    ("rotation", "b * cos", "a * cos"),
    ("rotation", "a * sin", "a * sin.detach()"),
    ("rotation", "a * sin", "a * sin.flip(-1)"),
    ("rotation", "(cos, cos)", "(cos, sin)"),
    ("rotation", "// 2, -1", "// 4, -1"),
    ("rotation", "complex(cos, sin)", "complex(cos, sin).conj()"),
    ("rotation", "y[..., 1::2] =", "y[..., 1::2] = 2 *"),
    ("layout", "self.second", "self.first"),
    ("layout", "self.second(k)", "k"),
]
CHANGES = STATEMENTS + REPLACEMENTS


def drawn(rng):
    scaled = rng.choice(DIVISIONS).format(rng.choice(MEANS).format(rng.choice(SQUARES)))
    centred = rng.choice(["", "", "y = y - y.mean(-1, keepdim=True); "])
    own = f"y = x.float(); {centred}y = {scaled}; return {rng.choice(WEIGHTS)}"
    width, spin = rng.choice([8, 16]), rng.choice(["spin", "spin_start", "spin_end"])
    return dict(
        norm=rng.choice([own, own, own, f"return {rng.choice(LIBRARY_NORMS)}"]),
        rotation=rng.choice(ROTATIONS),
        layout=rng.choice(LAYOUTS),
        width=width,
        span=width if spin == "spin" else width // 2,
        spin=spin,
        eps=rng.choice([1e-6, 1e-2]),
        q_heads=rng.choice([2, 4]),
        k_heads=rng.choice([1, 2]),
        before_norm="",
        before_rotation="",
        between="",
    )


def history(parts, path, is_patched):
    """For each of a few calls, its outputs, gradients and events; then the report and the launches."""
    path.write_text(MODULE.format(**parts))
    namespace = runpy.run_path(str(path))
    torch.manual_seed(0)
    model, seen = namespace["Attention"](), []
    report = ropekit.patch(model) if is_patched else None
    with ropekit.use_backend("torch"), kernel_calls() as calls:
        # The first has as many tokens as the keys may have heads.
        for tokens, mode in ((2, contextlib.nullcontext), (3, torch.no_grad), (17, contextlib.nullcontext)):
            angles = torch.randn(tokens, parts["span"] // 2)
            given = [each.requires_grad_() for each in (torch.randn(2, tokens, 12), angles.cos(), angles.sin())]
            with mode():
                outputs = model(*given)
            model.zero_grad()
            if learning := [each for each in outputs if each.requires_grad]:
                torch.autograd.backward(learning, [torch.randn(each.shape) for each in learning])
            seen.append([outputs, [each.grad for each in (*given, *model.parameters())], [*namespace["EVENTS"]]])
    return seen, report, calls


def compared(parts, folder):
    want = history(parts, folder / "stock.py", False)[0]
    got, report, calls = history(parts, folder / "patched.py", True)
    torch.testing.assert_close(got, want, atol=1e-3, rtol=2e-4, msg=lambda text: f"{text}\n{parts}")
    return report, calls


@pytest.mark.parametrize("seed", range(len(CHANGES)))
def test_a_module_fuses_and_its_changed_twin_keeps_its_meaning(seed, tmp_path):
    rng, (place, *texts) = random.Random(seed), CHANGES[seed % len(CHANGES)]
    old, new = ["", *texts][-2:]
    while old not in (parts := drawn(rng))[place]:
        pass
    with warnings.catch_warnings():
        warnings.simplefilter("error", ropekit.SlowPathWarning)
        report, calls = compared(parts, tmp_path)
    assert (report.fused, calls) == ([""], ["norm"] * 3), parts

    (changed := tmp_path / "changed").mkdir()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        report, calls = compared(parts | {place: parts[place].replace(old, new, 1)}, changed)
    assert warned or (bool(report.patched), bool(report.fused)) == (bool(calls), "norm" in calls), "an untrue report"
