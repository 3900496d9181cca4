"""patch on architectures that it has never met, and on lookalikes. Needs no transformers."""

import copy
import functools
import pickle
import pickletools
import sys
import warnings

import pytest
import torch
from torch import nn
from watching import entries, kernel_calls

import ropekit


def usual(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def rotated(q, k, cos, sin, unsqueeze_dim=1, gain=1):
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return usual(q, cos, sin) if gain == 1 else usual(q, cos, sin) * gain, usual(k, cos, sin)


class Norm(nn.Module):
    def __init__(self, formula=None):
        super().__init__()
        self.weight, self.dropout, self.tiny, self.formula = nn.Parameter(torch.rand(16) + 0.5), 0.1, 0.1, formula

    def forward(self, x):
        if self.formula:
            return self.formula(x, self.weight, self.tiny)
        return (x.float() * (x.float().square().mean(-1, keepdim=True) + self.tiny).rsqrt() * self.weight).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, make_norm=Norm):
        super().__init__()
        self.q_norm, self.k_norm = make_norm(), make_norm()

    def forward(self, q, k, cos, sin, between=None, unsqueeze_dim=1, gain=1):
        q = self.q_norm(q).transpose(1, 2)
        k = self.k_norm(k)
        k = k.transpose(1, 2)
        if between == "return":
            return q, k
        if between == "in place":
            q.clamp_(-0.5, 0.5)
        if between == "augmented":
            k *= 2
        return rotated(q, k, cos, sin, unsqueeze_dim, gain)


def inputs(dtype=torch.float32, tables=None, batch=2, length=5):
    return (
        *(torch.randn(2, 5, heads, 16, dtype=dtype) for heads in (4, 2)),
        *torch.randn(2, batch, length, 16, dtype=tables or dtype),
    )


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)


def norm_runs(module, *arguments, **options):
    """The module's result, and how many norms ran on their own."""
    with entries(Norm.forward) as runs:
        return module(*arguments, **options), len(runs)


@pytest.mark.parametrize("tables", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_every_pair_of_dtypes_keeps_its_bits_and_result_dtype(dtype, tables):
    module, given = Attention(), inputs(dtype, tables)
    expected = module(*given)
    assert ropekit.patch(module, fuse_norm=False).patched == [""]
    with warnings.catch_warnings(), ropekit.use_backend("torch"):
        warnings.simplefilter("error")
        assert_same(module(*given), expected)


@pytest.mark.filterwarnings("error")
def test_q_and_k_may_differ_in_dtype():
    module, (q, *others) = Attention(), inputs()
    expected = module(q.bfloat16(), *others)
    ropekit.patch(module, fuse_norm=False)
    assert_same(module(q.bfloat16(), *others), expected)


@pytest.mark.filterwarnings("ignore:.*a branch that could not be traced")
@pytest.mark.parametrize("between, alone", [(None, 0), ("return", 2), ("in place", 2), ("augmented", 2)])
def test_a_norm_runs_alone_only_if_its_result_has_another_use(between, alone):
    module, given = Attention(), inputs()
    expected = module(*given, between)
    assert ropekit.patch(module).fused == [""]
    result, runs = norm_runs(module, *given, between)
    assert runs == alone and all(type(x) is torch.Tensor for x in result)
    torch.testing.assert_close(result, expected)


def test_later_changes_to_a_norm_count():
    stock, given = Attention(), inputs()
    ropekit.patch(module := copy.deepcopy(stock))
    for change in (
        lambda m: [setattr(norm, "tiny", 2.0) for norm in m.children()],
        lambda m: setattr(m.k_norm, "tiny", 3.0),
    ):
        change(stock), change(module)
        torch.testing.assert_close(module(*given), stock(*given))
    stock.q_norm.weight = module.q_norm.weight = nn.Parameter(torch.full((1,), 2.0))
    with pytest.warns(ropekit.SlowPathWarning, match="a norm whose axes"):
        torch.testing.assert_close(module(*given), stock(*given))
    stock.q_norm = module.q_norm = stock.k_norm = module.k_norm = nn.LayerNorm(16)
    with kernel_calls() as calls:
        torch.testing.assert_close(module(*given), stock(*given))
    assert calls == ["norm"]


def test_a_weight_that_is_no_longer_a_parameter_is_still_used():
    module, given = Attention(), inputs()
    expected, weight = module(*given), module.q_norm.weight.detach()
    ropekit.patch(module)
    del module.q_norm.weight
    module.q_norm.weight = weight  # as FSDP1 and DataParallel leave it
    result, runs = norm_runs(module, *given)
    torch.testing.assert_close(result, expected)
    assert runs == 0


def test_a_transposed_alias_leaves_the_original_alone():
    class Aliasing(Attention):
        def forward(self, q, k, cos, sin, alias):
            q = self.q_norm(q)
            k = self.k_norm(k)
            if alias:
                other = q.transpose(1, 2)
                return other, q
            return rotated(q, k, cos, sin, 2)

    module, given = Aliasing(), inputs()
    expected = module(*given, True)
    assert ropekit.patch(module).fused == [""]
    assert_same(module(*given, True), expected)


def test_torchs_own_rms_norm_is_fused():
    module, given = Attention(lambda: nn.RMSNorm(16, eps=0.01)), inputs()
    expected = module(*given)
    assert ropekit.patch(module).fused == [""]
    torch.testing.assert_close(module(*given), expected)


@pytest.mark.parametrize(
    "make_norm",
    [
        lambda: nn.LayerNorm((2, 16)),
        lambda: Norm(lambda x, w, eps: w * x.mul_((x.square().mean(-1, keepdim=True) + eps).rsqrt())),
        lambda: Norm(lambda x, w, eps: w * x * (x.square().sum(-1, keepdim=True) + eps).rsqrt()),
        lambda: Norm(lambda x, w, eps: w * x / (x.square().mean(-1, keepdim=True).sqrt() + eps)),
        lambda: Norm(lambda x, w, eps: w * x * (x.square().mean((-1, -2), keepdim=True) + eps).rsqrt()),
        lambda: Norm(lambda x, w, eps: w * x * (x.abs().mean(-1, keepdim=True) + eps).rsqrt()),
    ],
)
def test_a_lookalike_norm_is_not_fused(make_norm):
    module, (_, *given) = Attention(make_norm), inputs()
    given = [given[0] + 1, *given]
    expected, report = module(*[x.clone() for x in given]), ropekit.patch(module)
    assert report.patched == list(report.unfused) == [""] and not report.fused
    assert_same(module(*given), expected)


def overwriting(q, k, cos, sin):
    results = rotated(q, k, cos, sin)
    return q.copy_(results[0]), k.copy_(results[1])


@pytest.mark.parametrize(
    "lookalike",
    [
        lambda q, k, cos, sin: (rotated(q, k, cos, sin)[0], k),
        lambda q, k, cos, sin: rotated(q, k, cos, sin, gain=1.0001),
        lambda q, k, cos, sin: rotated(q.clamp(-8, 8), k, cos, sin),
        lambda q, k, cos, sin: rotated(q, k, cos.flip(1), sin.flip(1)),
        lambda q, k, cos, sin: rotated(q, k, cos, sin * (torch.arange(q.shape[-1]) < 64)),
        lambda q, k, cos, sin: (*rotated(q, k, cos, sin), q),
        overwriting,
    ],
)
def test_what_surrounds_a_rotation_still_runs(lookalike):
    class Other(nn.Module):
        def forward(self, q, k, cos, sin):
            return lookalike(q, k, cos, sin)

    given = [*torch.randn(2, 2, 3, 5, 80) * 9, *torch.randn(2, 2, 5, 80)]
    expected = Other()(*[x.clone() for x in given])
    module = Other()
    assert ropekit.patch(module).patched
    with kernel_calls() as calls:
        assert_same(module(*given), expected)
    assert calls


@pytest.mark.parametrize(
    "lookalike",
    [
        lambda x, cos, sin: x * cos + torch.cat([-x[..., 5:], x[..., :5]], -1) * sin,
        lambda x, cos, sin: x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1).flip(1) * sin,
        lambda x, cos, sin: x * cos + torch.cat([-x[..., 8:], x[..., :8].half().float()], -1) * sin,
        lambda x, cos, sin: x * cos + x.flip(-1) * sin,
    ],
)
def test_what_only_looks_like_a_rotation_runs_as_written_and_says_so(lookalike):
    class Other(nn.Module):
        def forward(self, x, cos, sin):
            return lookalike(x, cos, sin)

    given = torch.randn(3, 2, 4, 16)
    ropekit.patch(module := Other())
    with kernel_calls() as calls, pytest.warns(ropekit.SlowPathWarning, match="a patched model"):
        assert_same(module(*given), lookalike(*given))
    assert not calls


@pytest.mark.parametrize(
    "given, options",
    [
        (inputs(), {"gain": 2}),
        ((*inputs()[:2], *torch.randn(2, 2, 5, 1)), {}),
        ((*inputs()[:3], torch.randn(1, 5, 16)), {}),
        (inputs(), {"unsqueeze_dim": -3}),
    ],
)
@pytest.mark.filterwarnings("ignore::ropekit.SlowPathWarning")
def test_an_unusual_call_gives_the_models_own_result(given, options):
    module = Attention()
    expected = module(*given, **options)
    ropekit.patch(module, fuse_norm=False)
    assert_same(module(*given, **options), expected)
    torch.compiler.reset()
    assert_same(torch.compile(module, backend="eager", fullgraph=True)(*given, **options), expected)


@pytest.mark.filterwarnings("ignore::ropekit.SlowPathWarning")
def test_a_wrong_call_raises_the_models_own_error():
    ropekit.patch(module := Attention())
    with pytest.raises(RuntimeError, match="must match the size"):
        module(*inputs(batch=3))
    with pytest.raises(TypeError, match="unexpected keyword argument 'other'"):
        module(*inputs(), other=1)


def test_tables_get_their_gradients():
    stock, given = Attention(), [x.requires_grad_() for x in inputs(batch=1)]
    ropekit.patch(module := copy.deepcopy(stock))
    ours, theirs = (
        torch.autograd.grad(sum(x.sin().sum() for x in m(*given)), [*given, *m.parameters()]) for m in (module, stock)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("saved", [None, slice(-5), slice(16, None)])
def test_a_forward_whose_source_is_missing_or_stale_is_skipped(tmp_path, saved):
    text = "def forward(self, q, k, cos, sin):\n q = self.q_norm(q)\n return rotated(q, k, cos, sin, 2)"
    path = tmp_path / "edited.py"
    if saved:
        path.write_text(text[saved])
    exec(compile(text, str(path), "exec"), namespace := {"rotated": rotated})
    with pytest.warns(UserWarning, match="the source of forward is missing"):
        assert list(ropekit.patch(type("Edited", (Attention,), {"forward": namespace["forward"]})()).skipped) == [""]


def test_a_norm_whose_result_is_captured_is_not_fused():
    class Capturing(Attention):
        def forward(self, q, k, cos, sin):
            q = self.q_norm(q)
            k = self.k_norm(k)
            later = lambda: q  # noqa: E731
            results = rotated(q, k, cos, sin, 2)
            return results, later()

    module, given = Capturing(), inputs()
    expected = module(*given)
    assert not ropekit.patch(module).fused
    assert_same(module(*given), expected)


def test_decorators_and_super_still_work():
    def doubled(method):
        @functools.wraps(method)
        def wrapper(*args):
            return [2 * x for x in method(*args)]

        return wrapper

    class Decorated(Attention):
        @doubled
        @torch.no_grad()
        def forward(self, q, k, cos, sin, *, axis=2):
            super().extra_repr()
            q = self.q_norm(q)
            k = self.k_norm(k)
            return rotated(q, k, cos, sin, axis)

    module, given = Decorated(), inputs()
    expected = module(*given)
    assert ropekit.patch(module).fused == [""]
    torch.testing.assert_close(result := module(*given), expected)
    assert not result[0].requires_grad


def test_what_cannot_be_reached_is_named():
    class Child(Attention):
        def forward(self, *given):
            return self.apply_rope(*given)

    model = nn.ModuleDict({"child": Child(), "replaced": Attention(), "plain": Attention(), "other": nn.Linear(1, 1)})
    model.replaced.forward = lambda *given: given
    report = ropekit.patch(model)
    assert report.patched == ["plain"] and list(report.skipped) == ["child", "replaced"]
    assert "apply_rope" in report.skipped["child"] and "replaced on this instance" in report.skipped["replaced"]


def test_bad_arguments_and_models_without_rope():
    with pytest.warns(UserWarning, match=r"changed nothing in Linear.*ropekit\.Rope or ropekit\.rotate"):
        assert ropekit.patch(nn.Linear(1, 1)) == ropekit.PatchReport()
    for verb in (ropekit.patch, ropekit.unpatch):
        with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
            verb("Qwen/Qwen3-0.6B")
    with pytest.raises(TypeError, match="fuse_norm"):
        ropekit.patch(Attention(), fuse_norm="no")
    with pytest.raises(TypeError, match="fuse_projection"):
        ropekit.patch(Attention(), fuse_projection=1)


def test_a_class_put_on_top_of_the_patch_keeps_it():
    ropekit.patch(module := Attention())
    module.__class__ = sharded = type("Sharded", (Attention,), {})
    for each in (copy.deepcopy(module), module):
        assert type(each) is sharded and norm_runs(each, *inputs())[1] == 0
        ropekit.unpatch(each)
        assert type(each) is sharded and norm_runs(each, *inputs())[1] == 2


def test_patching_ignores_and_keeps_the_callers_state(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "rotated", functools.partial(rotated))
    module = Attention()
    state, weight = torch.get_rng_state(), module.q_norm.weight.clone()
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        assert ropekit.patch(module).fused == [""]
    assert torch.equal(torch.get_rng_state(), state) and torch.equal(module.q_norm.weight, weight)
    assert module.q_norm.tiny == 0.1


def first_release_pickle(module, version=b"\x01", fuse_norm=pickle.NEWTRUE):
    """The opcodes that ropekit 0.1 wrote around a module's state. Every later release must open them."""
    revive = b"\x80\x02cropekit.integrations.transformers\n_revive\n"
    arguments = b"K" + version + f"c{__name__}\n{type(module).__name__}\n".encode() + fuse_norm + b"\x87R"
    return revive + arguments + pickle.dumps(vars(module), 2)[2:-1] + b"b."


@pytest.mark.parametrize("fuse_norm, alone", [(pickle.NEWTRUE, 0), (pickle.NEWFALSE, 2)])
def test_pickles_of_the_first_release_open(fuse_norm, alone):
    stock, given = Attention(), inputs()
    module = pickle.loads(first_release_pickle(stock, fuse_norm=fuse_norm))
    result, runs = norm_runs(module, *given)
    assert "forward" in vars(module) and runs == alone
    torch.testing.assert_close(result, stock(*given))


def test_a_pickle_holds_one_name_of_ropekit():
    ropekit.patch(module := Attention())
    words = [argument for _, argument, _ in pickletools.genops(pickle.dumps(module, 2)) if isinstance(argument, str)]
    assert [word for word in words if "ropekit" in word] == ["ropekit.integrations.transformers _revive"]
    assert module.__reduce_ex__(2)[1] == (2, Attention, (True, False))


def test_a_pickle_from_a_later_release_says_so():
    with pytest.raises(RuntimeError, match="upgrade ropekit"):
        pickle.loads(first_release_pickle(Attention(), version=b"\x03"))


def test_a_pickle_whose_model_code_has_changed_opens_unpatched(monkeypatch):
    ropekit.patch(module := Attention())
    saved = pickle.dumps(module)
    monkeypatch.setattr(sys.modules[__name__], "rotated", lambda q, k, *_: (q, k))
    with pytest.warns(UserWarning, match="restored without ropekit"):
        assert "forward" not in vars(pickle.loads(saved))


@pytest.mark.parametrize(
    "change", [lambda m: setattr(m.k_norm, "tiny", 3.0), lambda m: setattr(m, "k_norm", nn.Identity())]
)
def test_norms_that_cannot_share_a_launch_get_one_each(change):
    change(module := Attention())
    expected = module(*(given := inputs()))
    assert ropekit.patch(module) == ropekit.PatchReport(patched=[""], fused=[""])
    with kernel_calls() as calls:
        result, runs = norm_runs(module, *given)
    assert len(calls) == 2 and runs == 0
    torch.testing.assert_close(result, expected)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_scripted_modules_and_ropekits_own_are_passed_over():
    model = nn.ModuleList([torch.jit.script(nn.Linear(2, 2)), ropekit.Rope(4), Attention()])
    assert ropekit.patch(model) == ropekit.PatchReport(patched=["2"], fused=["2"])


class Counting(nn.Module):
    def forward(self, x, sizes):
        cached = sizes["frames"] * sizes["tokens"] + sizes["small frames"] * sizes["small tokens"]
        return x[: cached + (x.shape[0] * x.shape[1] - x.shape[2] * x.shape[3])]


def test_sums_of_products_of_sizes_are_no_rotation():
    with pytest.warns(UserWarning, match="found no rotation"):
        assert ropekit.patch(Counting()) == ropekit.PatchReport()
