"""The forms in which models hold their tables, and the places where they keep their rotation. Needs only torch."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from watching import kernel_calls

import ropekit

pytestmark = pytest.mark.filterwarnings("error::ropekit.SlowPathWarning")
B, S, H, D = 2, 6, 4, 8


def swapped(x):
    return torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)


def by_pairs(x, cos, sin):
    even, odd = x[..., 0::2].float(), x[..., 1::2].float()
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2).to(x.dtype)


def by_complex(x, table):
    return (
        torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * table[:, None])
        .flatten(-2)
        .type_as(x)
    )


def by_matrix(x, table):
    return (table * x.float().unflatten(-1, (-1, 1, 2))).sum(-1).flatten(-2).type_as(x)


def in_flat_heads(x, tables):
    first, second = x.unflatten(-1, (tables[0].shape[1], -1)).transpose(1, 2).float().chunk(2, -1)
    rotated = torch.cat([first * tables[0] - second * tables[1], second * tables[0] + first * tables[1]], -1)
    return rotated.transpose(1, 2).flatten(2).type_as(x)


def with_cast_tables(x, tables):
    return x * tables[0].to(x.dtype)[:, None] + swapped(x) * tables[1].to(x.dtype)[:, None]


def matrices(*shape):
    cos, sin = torch.randn(2, *shape)
    return torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))


def two(*shape):
    return tuple(torch.randn(2, *shape))


# A rotation, its table, and whether q has an axis of heads.
FORMS = {
    "pair": (lambda x, t: by_pairs(x, t[0][:, None], t[1][:, None]), lambda: two(S, D // 2), True),
    "even and odd": (lambda x, t: by_pairs(x, t[0][..., 0::2], t[1][..., 1::2]), lambda: two(1, S, 1, D), True),
    "by head": (lambda x, t: by_pairs(x, *t), lambda: two(S, H, D // 2), True),
    "joined, sin first": (lambda x, t: by_pairs(x, *t.chunk(2, -1)[::-1]), lambda: torch.randn(B, S, 1, D), True),
    "stacked": (lambda x, t: by_pairs(x, *t.unbind(-1)), lambda: torch.randn(S, 1, D // 2, 2), True),
    "matrix": (by_matrix, lambda: matrices(B, S, 1, D // 2), True),
    "cast": (with_cast_tables, lambda: two(S, D), True),
    "flat": (lambda x, t: by_pairs(x, *t), lambda: two(B, S, H * D // 2), False),
    "flat, by head": (in_flat_heads, lambda: two(B, H, S, D // 2), False),
    "complex": (by_complex, lambda: torch.randn(S, D // 2, dtype=torch.complex64), True),
    "complex128": (by_complex, lambda: torch.randn(S, D // 2, dtype=torch.complex128), True),
}


class Attention(nn.Module):
    def __init__(self, width=D):
        super().__init__()
        self.q_norm, self.k_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        nn.init.normal_(self.q_norm.weight)

    def forward(self, q, k, table):
        q, k = self.q_norm(q), self.k_norm(k)
        q = apply_rope(q, table)  # noqa: F821
        k = apply_rope(k, table)  # noqa: F821
        return q, k


@pytest.fixture
def subject(request, monkeypatch):
    function, table, has_heads = FORMS[request.param]
    monkeypatch.setattr(sys.modules[__name__], "apply_rope", function, raising=False)
    q, k = torch.randn(2, B, S, H, D) if has_heads else torch.randn(2, B, S, H * D)
    return Attention(q.shape[-1]), q, k, table()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("subject", [name for name in FORMS if "complex" not in name], indirect=True)
def test_each_form_keeps_every_bit_in_one_launch(subject, dtype):
    module, q, k, table = subject
    expected = module.to(dtype)(q.to(dtype), k.to(dtype), table)
    assert ropekit.patch(module, fuse_norm=False).patched
    with kernel_calls() as calls, ropekit.use_backend("torch"):
        result = module(q.to(dtype), k.to(dtype), table)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, check_stride=True)
    assert calls == ["plain"]


@pytest.mark.parametrize("subject", ["even and odd", "flat", "complex128"], indirect=True)
def test_every_backend_reads_strided_tables(subject, device):
    test_each_form_is_fused_and_trains(subject, device)


@pytest.mark.parametrize("subject", FORMS, indirect=True)
def test_each_form_is_fused_and_trains(subject, device="cpu"):
    stock, q, k, table = subject
    table = table.to(device) if isinstance(table, torch.Tensor) else [each.to(device) for each in table]
    patched = copy.deepcopy(stock.to(device))
    assert ropekit.patch(patched).fused
    heads, results = [x.to(device).requires_grad_() for x in (q, k)], []
    with kernel_calls() as calls:
        for module in (patched, stock):
            rotated = module(*heads, table)
            results.append((rotated, torch.autograd.grad(rotated, [*heads, *module.parameters()], heads[::-1])))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert calls == ["norm"]


@pytest.mark.parametrize("subject", [name for name in FORMS if name != "matrix"], indirect=True)
def test_tables_are_read_where_they_lie(subject):
    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.extend([] if operator.is_view else [operator.name()])
            return operator(*args, **(kwargs or {}))

    (module, q, k, table), seen = subject, []
    ropekit.patch(module)
    with torch.no_grad(), Operators():
        module(q, k, table)
    assert seen == ["ropekit::rotate"]


@pytest.mark.parametrize("subject", ["complex"], indirect=True)
def test_a_complex_product_is_taken_only_with_its_norm(subject):
    module = subject[0]
    with pytest.warns(UserWarning, match="only to a rounding"):
        assert list(ropekit.patch(module, fuse_norm=False).skipped) == [""]
    module.q_norm = module.k_norm = nn.Identity()
    with pytest.warns(UserWarning, match="only to a rounding"):
        assert list(ropekit.patch(module).skipped) == [""]


@pytest.mark.parametrize("subject", ["matrix"], indirect=True)
@pytest.mark.parametrize("change", [torch.randn_like, torch.Tensor.requires_grad_])
def test_all_four_entries_of_a_matrix_count(subject, change):
    module, q, k, table = subject
    expected = module(q, k, other := change(table.clone()))
    ropekit.patch(module)
    module(q, k, table)
    torch.testing.assert_close(results := module(q, k, other), expected)
    if other.requires_grad:
        torch.testing.assert_close(*[torch.autograd.grad(each, other, (q, k)) for each in (results, expected)])


def rotary_of_patches(x, cos, sin, skip=0):
    """Leading tokens do not rotate, and the tables may be too long."""
    rest = x[:, skip:]
    return torch.cat([x[:, :skip], rest * cos[: rest.shape[1]] + swapped(rest) * sin[: rest.shape[1]]], 1)


def apply_rotary(x, cos, sin, interleaved=False):
    return (
        x * cos
        + (swapped(x) if interleaved else torch.cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], -1))
        * sin
    )


class Processor:
    def __call__(self, attention, x, cos, sin):
        return apply_rotary(x, cos, sin)


class Places(nn.Module):
    def __init__(self):
        super().__init__()
        self.processor = Processor()

    def imported(self, x, cos, sin):
        from test_patch_tables import apply_rotary as apply_rope

        return apply_rope(x, sin=sin, cos=cos)

    def closure(self, x, cos, sin):
        def apply_rope(x: torch.Tensor, cos, sin) -> torch.Tensor:
            return by_pairs(x, cos[..., 0::2], sin[..., 0::2])

        return apply_rope(x, *(cos, sin))

    def closure_with_a_variable(self, x, cos, sin):
        def rotate(x):
            return x * cos + swapped(x) * sin

        return rotate(x)

    def inline(self, x, cos, sin):
        return (cos * x.float() - swapped(x.float()) * sin.mul(2)).type_as(x)

    def flag(self, x, cos, sin):
        return apply_rotary(x, cos, sin, interleaved=len(x) > 1)

    def passed_on(self, x, cos, sin):
        return next(map(apply_rotary, [x], [cos], [sin]))

    def short_tables(self, x, cos, sin):
        return rotary_of_patches(x, cos, sin, skip=len(x))

    def method(self, x, cos, sin):
        return self.inline(x, cos, sin)

    def delegate(self, x, cos, sin):
        return self.processor(self, x, cos, sin)

    def in_a_block(self, x, cos, sin):
        with torch.no_grad():
            for _ in range(1):
                x = apply_rotary(x, cos, sin)
        return x


@pytest.mark.parametrize("place", [name for name in vars(Places) if name[0] != "_"])
def test_a_rotation_is_found_wherever_it_is_kept(place):
    module = type("Attention", (Places,), {"forward": getattr(Places, place)})()
    given = torch.randn(B, S, H, D).bfloat16(), *torch.randn(2, S, 1, D)
    expected = module(*given)
    assert ropekit.patch(module) == ropekit.PatchReport(patched=[""])
    with kernel_calls() as calls, ropekit.use_backend("torch"):
        assert torch.equal(module(*given), expected) and calls == ["plain"]
        if place in ("imported", "closure", "delegate", "in_a_block"):
            torch.compiler.reset()
            assert torch.equal(torch.compile(module, backend="eager", fullgraph=True)(*given), expected)
