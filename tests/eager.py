"""RoPE as models write it, which the adapters' tests compare with. It shares no code with ropekit."""

import torch
from torch.testing import assert_close


def rotate(x, cos, sin, neox=True, start=0):
    """Stepwise rounding. x is [tokens..., heads, dim], and the tables [tokens..., pairs]."""
    cos, sin, pairs = cos.unsqueeze(-2), sin.unsqueeze(-2), cos.shape[-1]
    end = start + 2 * pairs
    first = slice(start, start + pairs) if neox else slice(start, end, 2)
    second = slice(start + pairs, end) if neox else slice(start + 1, end, 2)
    y = x.clone()
    y[..., first] = x[..., first] * cos - x[..., second] * sin
    y[..., second] = x[..., second] * cos + x[..., first] * sin
    return y


def rotate_once(x, cos, sin, neox=True):
    """Single rounding."""
    return rotate(x.float(), cos.float(), sin.float(), neox).to(x.dtype)


def rotate_flat(x, head_size, rows, neox=True, start=0):
    """x has the token axes of rows, which come from a packed table, however they and its heads are flattened."""
    heads = x.reshape(*rows.shape[:-1], -1, head_size)
    return rotate(heads, *rows.chunk(2, -1), neox, start).reshape(x.shape)


def frequencies(rotary_dim, base=10_000.0):
    return base ** -(torch.arange(0, rotary_dim, 2, dtype=torch.float64) / rotary_dim)


def table(positions, inv_freq):
    """Packed, in float64."""
    angles = positions.double()[..., None] * inv_freq.to(positions.device)
    return torch.cat([angles.cos(), angles.sin()], -1)


def mrope_rows(table, positions, axis_of_pair):
    """One packed row a token, with each column from the position on its pair's axis."""
    return torch.stack([table[positions[axis], column] for column, axis in enumerate(2 * axis_of_pair)], -1)


def rms_norm(x, weight, eps):
    x = x.float()
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.float()


def to_fp8(x, dtype):
    return x.float().clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def randn(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device=device)


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)
