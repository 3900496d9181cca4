import doctest

import pytest
import torch

import ropekit
from ropekit import Rope, axes

T_H_W = torch.tensor([[2], [3], [5]])  # Equal positions would hide a wrong map.
CHUNKED_ANGLES = [2, 0.430887, 0.139248, 0.03, 0.010772, 0.002321]
INTERLEAVED_ANGLES = [2, 0.646330, 0.232079, 0.02, 0.006463, 0.002321]


def mrope(**block):
    block = {"rope_type": "default", "mrope_section": [2, 2, 2], **block}
    return Rope.from_config({"head_dim": 12, "rope_theta": 10_000, "rope_scaling": block}, pairing="half")


def assert_angles(rotate, expected, device):
    q = torch.tensor([[[1.0] * 6 + [0.0] * 6]], device=device)
    cos, sin = rotate(q, None, T_H_W.to(device))[0].cpu().view(2, 6)
    torch.testing.assert_close(torch.atan2(sin, cos), torch.tensor(expected), rtol=0, atol=2e-6)


def test_the_docstrings_examples():
    assert doctest.testmod(axes)[:2] == (0, 4)


@pytest.mark.parametrize(("interleaved", "expected"), [(False, CHUNKED_ANGLES), (True, INTERLEAVED_ANGLES)])
def test_each_pair_follows_its_axis(device, interleaved, expected):
    assert_angles(mrope(mrope_interleaved=interleaved), expected, device)


def test_the_interleaved_layout_survives_compilation():
    compiled = torch.compile(mrope(mrope_interleaved=True), fullgraph=True, backend="aot_eager")
    assert_angles(compiled, INTERLEAVED_ANGLES, "cpu")


def test_axes_count_pairs_when_the_pairing_is_interleaved(device):
    rope = Rope(6, pairing="interleaved", axes=axes.chunked([1, 1, 1]))
    q, positions = torch.arange(1.0, 7, device=device).view(1, 1, 6), T_H_W.to(device)
    tables = Rope(6).cos_sin(torch.arange(6, device=device))
    expected = torch.tensor([[[-2.234742, 0.077004, 2.415770, 4.377677, 4.935078, 6.053512]]])
    from_tables, _ = ropekit.rotate(q, None, *tables, positions, pairing="interleaved", axes=rope.axes)
    torch.testing.assert_close(rope(q, None, positions)[0].cpu(), expected)
    torch.testing.assert_close(from_tables.cpu(), expected)


def test_flux_with_float_ids(device):
    dims = (16, 56, 56)
    which, inv_freq = axes.axial(dims)
    rope = Rope(128, pairing="interleaved", axes=which, inv_freq=inv_freq)
    q, ids = torch.randn(7, 2, 128), torch.rand(7, 3) * 200 - 50

    # Each axis is a whole one-axis RoPE on its own slice of the head.
    turned = []
    for part, position in zip(q.double().split(dims, -1), ids.double().T, strict=True):
        angles = position[:, None, None] * 10_000 ** -(torch.arange(0, part.shape[-1], 2).double() / part.shape[-1])
        turned.append(torch.view_as_real(torch.complex(part[..., 0::2], part[..., 1::2]) * (1j * angles).exp()))
    actual, _ = rope(q.to(device), None, ids.to(device).T)
    torch.testing.assert_close(actual.cpu(), torch.cat(turned, -2).flatten(-2).float())


@pytest.mark.parametrize("sections", [[24, 20, 20], [11, 11, 10], [4, 0, 2], [3, 3], [4, 2, 2, 2], [5]])
def test_layouts_give_each_axis_its_section(sections):
    for layout in (axes.chunked, axes.interleaved):
        assert [layout(sections).count(axis) for axis in range(len(sections))] == sections


def test_published_layouts():
    assert axes.chunked([16, 24, 24]) == (0,) * 16 + (1,) * 24 + (2,) * 24
    assert axes.interleaved([24, 20, 20]) == (0, 1, 2) * 20 + (0,) * 4
    assert axes.spatial_first([22, 22, 20]) == (1, 2) * 22 + (0,) * 20


@pytest.mark.parametrize("helper", [axes.chunked, axes.interleaved, axes.spatial_first, axes.axial])
@pytest.mark.parametrize("sizes", [[], [0, 0, 0], [2, 2, -2], [2.0, 2, 2], [True] * 3, "222", 6, None], ids=repr)
def test_bad_sizes_are_refused(helper, sizes):
    with pytest.raises((TypeError, ValueError), match=r"(sections|dims) must"):
        helper(sizes)


def test_each_helpers_own_conditions():
    with pytest.raises(ValueError, match="height equal to width"):
        axes.spatial_first([16, 24, 24])
    with pytest.raises(ValueError, match="even"):
        axes.axial([3, 4])
    with pytest.raises(ValueError, match="base"):
        axes.axial([2, 4], base=0)
