"""patch beside other libraries that patch, and as its report prints. Needs only torch."""

import functools
import pickle
import sys
import warnings

import pytest
import torch
from test_patch_recognition import Attention, Norm, inputs, rotated
from torch import nn
from watching import kernel_calls

import ropekit

SOURCE = sys.modules[Attention.__module__]


def run(module, given):
    with kernel_calls() as calls:
        return module(*given), calls


def doubled(function):
    return lambda *given, **options: function(*given[:-1], given[-1] * 2, **options)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "owner, name", [(Attention, "forward"), (Norm, "forward"), (SOURCE, "rotated"), (SOURCE, "usual")]
)
def test_what_another_library_replaces_after_the_patch_runs(owner, name, compiled):
    module, given = Attention(), inputs()
    before = module(*given)
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(owner, name, replacement := doubled(getattr(owner, name)))
        expected = module(*given)
    ropekit.patch(module)
    torch.compiler.reset()
    call = torch.compile(module, backend="eager", fullgraph=True) if compiled else module
    torch.testing.assert_close(call(*given), before)
    with pytest.MonkeyPatch.context() as patches, warnings.catch_warnings():
        warnings.simplefilter("ignore", ropekit.SlowPathWarning)
        patches.setattr(owner, name, replacement)
        torch.testing.assert_close(call(*given), expected)
    assert run(module, given)[1] == ["norm"] and not torch.allclose(before[0], expected[0])


def test_patching_again_reaches_into_another_librarys_forward(monkeypatch):
    stock = Attention.forward

    def forward(self, *given):
        return stock(self, *given)[::-1]

    monkeypatch.setattr(Attention, "forward", forward)
    module, given = Attention(), inputs()
    expected = module(*given)
    assert ropekit.patch(module).fused == [""] and run(module, given)[1] == ["norm"]
    torch.testing.assert_close(module(*given), expected)


@pytest.mark.parametrize("library, kept", [("liger_kernel.transformers.rope", True), ("unknown", False)])
def test_a_gpu_kernel_in_the_rotations_place_gives_way_only_if_it_is_known_to_be_equal(monkeypatch, library, kept):
    def kernel(q, k, cos, sin, *options):
        return functools.reduce(lambda *_: rotated(q, k, cos, sin, *options), "ab")  # No trace can follow that.

    kernel.__module__ = library
    ropekit.patch(module := Attention())
    monkeypatch.setattr(SOURCE, "rotated", kernel)
    with warnings.catch_warnings(record=True):
        assert bool(run(module, inputs())[1]) == kept
        report = ropekit.patch(module)
    assert bool(report.patched) == bool(run(module, inputs())[1]) == kept


def test_a_hook_that_holds_the_patched_forward_follows_later_patches():
    ropekit.patch(module := Attention())
    module.forward = functools.wraps(inner := module.forward)(lambda *given: inner(*given))
    assert ropekit.patch(module, fuse_norm=False).patched and run(module, inputs())[1] == ["plain"]
    ropekit.unpatch(module)
    assert run(module, inputs())[1] == []


def test_a_report_prints_in_a_few_lines():
    blocks = nn.ModuleList(nn.ModuleDict({"attn": Attention()}) for _ in range(60))
    blocks[7].attn.k_norm.register_forward_hook(lambda *_: None)
    blocks[9].attn.forward = print
    report = ropekit.patch(nn.ModuleDict({"blocks": blocks}))
    assert str(report) == repr(report) and str(report).splitlines() == [
        "PatchReport",
        "  patched: 59 modules (blocks.*.attn)",
        "  fused: 58 modules (blocks.*.attn)",
        f"  unfused: 1 module (blocks.*.attn): {report.unfused['blocks.7.attn']}",
        f"  skipped: 1 module (blocks.*.attn): {report.skipped['blocks.9.attn']}",
    ]
    many = ropekit.PatchReport(skipped={f"layer{index}": f"reason {index}" for index in range(60)})
    assert len(str(many).splitlines()) == 6 and "57 more" in str(many)


def test_a_report_that_the_first_release_pickled_opens():
    old = b"\x80\x02cropekit.integrations.transformers\nPatchReport\n)\x81"
    state = {"patched": ["a"], "skipped": {}, "fused": [], "unfused": {}}
    assert pickle.loads(old + pickle.dumps(state, 2)[2:-1] + b"b.") == ropekit.PatchReport(["a"])
