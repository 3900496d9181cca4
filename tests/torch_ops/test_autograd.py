import itertools
from unittest import mock

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.profiler import profile
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import ropekit
from ropekit import QKNorm, Rope, Store, rotate
from ropekit.backends import reference
from ropekit.call.constants import pack_frequencies
from ropekit.call.description import Call, Options
from ropekit.plans import cache
from ropekit.torch_ops.router import run_call

pytestmark = pytest.mark.filterwarnings("ignore::ropekit.SlowPathWarning")

R1 = [-1.984111, 1.959901, 2.462378, 4.019800]
NORM = {"eps": 1e-6, "q_weight": (8,), "k_weight": (8,)}
FREQUENCIES = {"cos": None, "sin": None, "frequencies": pack_frequencies([1, 0.3, 0.1, 0.01], 1.25)}
LOOKED_UP = {"cos": (5, 4), "sin": (5, 4), "positions": [[4, 0, 4], [1, 2, 0]]}
PER_ELEMENT = {"cos": (3, 8), "sin": (3, 8)}
AXES = {"axes": (0, 1, 1, 0), "positions": [[[4, 0, 4]], [[1, 2, 0]]]}
LAYER_NORM = {**NORM, "subtract_mean": True, "q_bias": (8,), "k_bias": (8,)}
BY_HEAD = {"k": (2, 3, 2, 8), "cos": (2, 3, 2, 4), "sin": (2, 3, 2, 4)}
PARTIAL = {"rotary_dim": 4, "q_start": 2, "k_start": 2, "cos": (3, 2), "sin": (3, 2)}
# Changes to a plain call. For a tensor, a tuple is the shape of one that learns and a list is its values.
CASES = {
    "plain": {},
    "no k": {"k": None},
    "interleaved": {"pairing": "interleaved"},
    "inverse": {"inverse": True},
    "stepwise": {"stepwise": True},
    "heads first": {"head_axis": 1, "q": (2, 2, 3, 8), "k": (2, 1, 3, 8)},
    "table per row": {"cos": (2, 3, 4), "sin": (2, 3, 4)},
    "partial": PARTIAL,
    "two widths": {"q": (2, 3, 2, 10), "q_start": 2},
    "per element": PER_ELEMENT,
    "per element, interleaved, inverse": {**PER_ELEMENT, "pairing": "interleaved", "inverse": True},
    "out_pairing": {"pairing": "interleaved", "out_pairing": "half"},
    "out_pairing, per element": {**PER_ELEMENT, "out_pairing": "interleaved"},
    "out_dtype": {"out_dtype": torch.float64},
    "positions": LOOKED_UP,
    "offsets": {**LOOKED_UP, "offsets": [-1, 1, 0]},
    "axes": {**LOOKED_UP, **AXES},
    "axes, per element": {**AXES, "cos": (5, 8), "sin": (5, 8)},
    "frequencies": {**FREQUENCIES, "positions": [-3, 0, 70]},
    "frequencies, axes": {**FREQUENCIES, **AXES},
    "inv_freq": {"cos": None, "sin": None, "inv_freq": [1, 0.5, 0.25, 0.125], "positions": [3, 1, 2]},
    "norm": NORM,
    "norm, no k": {**NORM, "k": None, "k_weight": None},
    "norm, no weights": {"eps": 1e-3},
    "norm, one weight": {**NORM, "q_weight": None},
    "norm, weights per head": {**NORM, "q_weight": (2, 8), "k_weight": (1, 8), "weight_offset": 1.0},
    "norm, partial": {**NORM, **PARTIAL},
    "norm, heads first": {**NORM, "head_axis": 1, "q": (2, 2, 3, 8), "k": (2, 1, 3, 8), "inverse": True},
    "norm, out_pairing": {**NORM, **PER_ELEMENT, "pairing": "interleaved", "out_pairing": "half"},
    "norm, frequencies, axes": {**NORM, **FREQUENCIES, **AXES},
    "no q": {"q": None},
    "norm, no q": {**NORM, "q": None, "q_weight": None},
    "tables like q": {"cos": (2, 1, 1, 4), "sin": (2, 1, 1, 4)},
    "angles by head": {**BY_HEAD, "cos": (1, 3, 2, 8), "sin": (1, 3, 2, 8)},
    "layer norm": LAYER_NORM,
    "bias alone": {"eps": 1e-3, "k_bias": (1, 8)},
    "across heads": {**NORM, "across_heads": True, "q_weight": (16,), "q_bias": (2, 8)},
    "across heads, by head": {**LAYER_NORM, **BY_HEAD, "across_heads": True, "q_bias": (16,)},
    "after rotation": {**NORM, **PER_ELEMENT, "after_rotation": True, "out_pairing": "interleaved"},
    "everything, partial": {**LAYER_NORM, **PARTIAL, "after_rotation": True, "across_heads": True, "inverse": True},
}
ON_EVERY_BACKEND = ["per element", "norm, out_pairing", "norm, weights per head", "norm, partial"]


def build(case, device="cpu", dtype=torch.float64):
    """A case as a function of its learning tensors, the same function in plain PyTorch, and those tensors."""
    given = {"q": (2, 3, 2, 8), "k": (2, 3, 1, 8), "cos": (3, 4), "sin": (3, 4), **CASES[case]}
    options = Options(**{name: given.pop(name) for name in Options._fields if name in given})
    fixed = {name: torch.tensor(value, device=device) for name, value in given.items() if isinstance(value, list)}
    names = [name for name, value in given.items() if isinstance(value, tuple)]

    def function(run):
        def apply(*tensors):
            call = Call(options, **fixed, **dict(zip(names, tensors, strict=True)))
            return tuple(out for out in run(call) if out is not None)

        return apply

    tensors = [torch.randn(given[name], device=device, dtype=dtype, requires_grad=True) for name in names]
    return function(run_call), function(reference.forward), tensors


def leaves(*shapes, device="cpu", dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def eager(x, positions, weight=None):
    """Norm and rotation as model code writes them."""
    if weight is not None:
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight
    width = x.shape[-1]
    angles = positions[..., None, None] * 1e4 ** (-torch.arange(0, width, 2, device=x.device).double() / width)
    cos, sin, (a, b) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def saved_by(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function()
    return saved


@pytest.mark.parametrize("case", CASES)
def test_first_and_second_derivatives(case):
    function, _, tensors = build(case)
    with ropekit.use_backend("torch"):
        assert gradcheck(function, tensors, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
        assert gradgradcheck(function, tensors, fast_mode=True)


@pytest.mark.parametrize("case", ON_EVERY_BACKEND)
def test_each_backend_matches_autograd_through_the_definition(case, device):
    function, definition, tensors = build(case, device)
    grads = [torch.randn_like(out) for out in definition(*tensors)]
    expected = torch.autograd.grad(definition(*tensors), tensors, grads)
    torch.testing.assert_close(torch.autograd.grad(function(*tensors), tensors, grads), expected)


@pytest.mark.parametrize("case", ["plain", "two widths", "norm"])
def test_any_one_input_learns_from_any_one_output(case):
    function, definition, tensors = build(case)
    for learning, used in itertools.product(tensors, range(2)):
        inputs = [x if x is learning else x.detach() for x in tensors]
        with ropekit.use_backend("torch"):
            out, expected = function(*inputs)[used], definition(*inputs)[used]
        assert out.requires_grad == expected.requires_grad
        if out.requires_grad:
            grad = torch.randn_like(out)
            torch.testing.assert_close(*[torch.autograd.grad(y, learning, grad) for y in (out, expected)])


@pytest.mark.parametrize("options", [{}, {"eps": 1e-6}, {"stepwise": True}])
def test_a_wider_output_gives_gradients_in_the_inputs_dtypes(options):
    q, cos, sin = leaves((3, 2, 8), (3, 8), (3, 8), dtype=torch.bfloat16)
    options = Options(out_dtype=torch.float32, **options)
    with ropekit.use_backend("torch"):
        out, _ = run_call(Call(options, q, None, cos, sin))
    exact, _ = reference.forward(Call(Options(eps=options.eps), q.double(), None, cos.double(), sin.double()))
    grad = torch.randn_like(out)
    assert out.dtype == torch.float32
    expected = torch.autograd.grad(exact, (q, cos, sin), grad.double())
    torch.testing.assert_close(torch.autograd.grad(out, (q, cos, sin), grad), expected)


def test_bfloat16_norm_gradients_are_rounded_once_and_repeat_bit_for_bit(device):
    tokens = 3000 if device.type == "cuda" else 41
    tensors = q, k, *weights = leaves((tokens, 2, 8), (tokens, 1, 8), 8, 8, device=device, dtype=torch.bfloat16)
    positions, grads = torch.arange(tokens, device=device), [torch.randn_like(x) for x in (q, k)]
    first, second = (
        torch.autograd.grad(Rope(8)(q, k, positions, norm=QKNorm(*weights)), tensors, grads) for _ in range(2)
    )
    exact = [eager(x.double(), positions, weight.double()) for x, weight in zip((q, k), weights, strict=True)]
    expected = torch.autograd.grad(exact, tensors, [grad.double() for grad in grads])
    torch.testing.assert_close(first, expected, rtol=2**-7, atol=1e-3)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(0, 2, 8), (3, 0, 8)])
def test_empty_inputs_give_weights_a_zero_gradient(shape, device):
    q, weight = leaves(shape, 8, device=device)
    Rope(8)(q, None, torch.arange(len(q), device=device), norm=QKNorm(weight, None))[0].sum().backward()
    assert q.grad.shape == shape
    assert weight.grad.tolist() == [0] * 8


def test_only_positions_are_saved_unless_a_norm_or_a_table_needs_the_inputs():
    q, k, weight, table = leaves((3, 2, 8), (3, 1, 8), 8, (3, 4))
    positions, cos = torch.arange(3), torch.randn(3, 4)
    for function, expected in [
        (lambda: Rope(8)(q, k, positions), [positions]),
        (lambda: rotate(q, k, cos, cos), [cos, cos]),
        (lambda: rotate(q, k, cos, table), [q, k, cos, table]),
        (lambda: Rope(8)(q, k, positions, norm=QKNorm(weight, None)), [q, k, positions, weight]),
    ]:
        assert [x.data_ptr() for x in saved_by(function)] == [x.data_ptr() for x in expected]


def test_plain_backward_is_one_launch_on_the_forwards_backend():
    pytest.importorskip("numba")
    q, k = leaves((3, 2, 8), (3, 1, 8))
    grads, launches = [torch.randn_like(x) for x in (q, k)], []
    with ropekit.use_backend("cpu"):
        outputs = Rope(8)(q, k, torch.arange(3))
    bind = cache._bind

    def counting_bind(*arguments):
        launch = bind(*arguments)
        arguments[0].launches.clear()
        return lambda: launches.append(arguments) or launch()

    with mock.patch.multiple(cache, _bind=counting_bind, _plans={}), ropekit.use_backend("torch"):
        torch.autograd.grad(outputs, (q, k), grads, retain_graph=True)
        with profile() as profiler:
            torch.autograd.grad(outputs, (q, k), grads)
    assert len(launches) == 2  # one for each of the two passes
    operators = {event.name for event in profiler.events() if event.name.startswith("aten::")}
    assert operators <= {"aten::empty_like", "aten::empty_strided", "aten::empty"}


@pytest.mark.gpu
def test_plain_backward_is_one_kernel():
    q, k = leaves((3, 2, 8), (3, 1, 8), device="cuda")
    outputs, grads = Rope(8)(q, k, torch.arange(3, device="cuda")), [torch.randn_like(x) for x in (q, k)]
    torch.autograd.grad(outputs, (q, k), grads, retain_graph=True)
    torch.cuda.synchronize()
    with profile() as profiler:
        torch.autograd.grad(outputs, (q, k), grads)
        torch.cuda.synchronize()
    assert sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profiler.events()) == 1


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::ropekit.SlowPathWarning")
def test_norm_backward_repeats_bit_for_bit_at_a_models_size():
    (qkv,), weights = leaves((2, 2051, 48, 128), device="cuda", dtype=torch.bfloat16), leaves(128, 128, device="cuda")
    (q, k, _), positions = qkv.split([32, 8, 8], 2), torch.arange(2051, device="cuda")
    outputs, grads = Rope(128)(q, k, positions, norm=QKNorm(*weights)), [torch.randn_like(x) for x in (q, k)]
    first, *later = (torch.autograd.grad(outputs, (q, k, *weights), grads, retain_graph=True) for _ in range(10))
    assert all(all(map(torch.equal, first, each)) for each in later)

    exact = [eager(x.double(), positions, weight.double()) for x, weight in zip((q, k), weights, strict=True)]
    expected = torch.autograd.grad(exact, (q, k, *weights), [grad.double() for grad in grads])
    torch.testing.assert_close(first[:2], expected[:2], rtol=2**-7, atol=1e-4)
    torch.testing.assert_close(first[2:], expected[2:], rtol=1e-4, atol=1e-2)  # sums of 131264 terms, each near 1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_cuda_autocast_changes_no_bit(dtype):
    x, projection, *weights = leaves((257, 16), (6 * 128, 16), 128, 128, device="cuda")
    positions, results = torch.arange(257, device="cuda"), []
    with torch.autocast("cuda", dtype):
        q, k = torch.nn.functional.linear(x, projection).view(257, 6, 128).split([4, 2], 1)
    grads = [torch.randn_like(each) for each in (q, k)]
    for enabled in (True, False):
        with torch.autocast("cuda", dtype, enabled=enabled):
            outputs = Rope(128)(q, k, positions, norm=QKNorm(*weights))
        results.append([*outputs, *torch.autograd.grad(outputs, (q, k, *weights), grads)])
    assert [each.dtype for each in results[0]] == [dtype] * 4 + [torch.float32] * 2
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_training_after_a_meta_build_and_a_first_call_in_inference_mode(device):
    with torch.device("meta"):
        rope = Rope(4)
    rope.to_empty(device=device).load_state_dict({})
    x, position = torch.tensor([[[1.0, 2, 3, 4]]], device=device), torch.tensor([1], device=device)
    with torch.inference_mode():
        rope(x, None, position)
    out, _ = rope(x.requires_grad_(), None, position)
    out.sum().backward()  # This gradient has stride 0.
    assert out.flatten().tolist() == pytest.approx(R1, abs=1e-5)
    assert x.grad.flatten().tolist() == pytest.approx([1.381773, 1.009950, -0.301169, 0.989950], abs=1e-5)


@pytest.mark.parametrize("case", ["per element", "norm, partial"])
def test_inputs_and_incoming_gradients_are_never_overwritten(case, device):
    function, _, tensors = build(case, device)
    grads = [torch.randn_like(x) for x in tensors[:2]]
    before = [x.clone() for x in (*tensors, *grads)]
    torch.autograd.backward(function(*tensors), grads)
    torch.testing.assert_close([*tensors, *grads], before, rtol=0, atol=0)


def test_results_may_be_changed_in_place_before_backward():
    (q,), positions = leaves((3, 2, 8)), torch.arange(3)
    out = Rope(8)(q, None, positions)[0].mul_(2)
    torch.testing.assert_close(*[torch.autograd.grad(y.sum(), q) for y in (out, 2 * eager(q, positions))])


def test_changing_positions_before_backward_raises():
    (q,), positions = leaves((3, 2, 8)), torch.arange(3)
    out, _ = Rope(8)(q, None, positions)
    positions += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("option", ["inplace", "out", "store"])
@pytest.mark.parametrize("learning", ["q", "k", "cos", "q_weight"])
def test_writing_raises_first_if_a_gradient_is_required(option, learning):
    shapes = {"q": (3, 2, 8), "k": (3, 1, 8), "cos": (3, 4), "q_weight": (8,)}
    tensors = q, k, cos, weight = [torch.randn(shape, requires_grad=name == learning) for name, shape in shapes.items()]
    out = torch.zeros(3, 2, 8), torch.zeros(3, 1, 8)
    value = {"inplace": True, "out": out, "store": Store(k_cache=out[1], slots=torch.arange(3))}[option]

    def call():
        rotate(q, k, cos, cos, norm=QKNorm(weight, None), **{option: value})

    for _ in range(2):  # without a plan, then with one
        before = [x.clone() for x in (*tensors, *out)]
        with pytest.raises(RuntimeError, match=f"^{learning} requires grad"):
            call()
        torch.testing.assert_close([*tensors, *out], before, rtol=0, atol=0)
        written = k if option == "inplace" else out[1]
        version = written._version
        with torch.no_grad():
            call()
        assert written._version > version


def test_positions_that_require_grad_raise():
    q, positions = leaves((3, 2, 8), 3)
    with pytest.raises(RuntimeError, match="positions requires grad"):
        Rope(8)(q, None, positions)


def save_everything():
    return create_selective_checkpoint_contexts(lambda *args, **kwargs: CheckpointPolicy.PREFER_SAVE)


WRAPPERS = {
    "autocast": lambda function, *tensors: torch.autocast("cpu", torch.bfloat16)(function)(*tensors),
    "checkpoint": lambda *args: checkpoint(*args, use_reentrant=False),
    "reentrant checkpoint": lambda *args: checkpoint(*args, use_reentrant=True),
    "selective checkpoint": lambda *args: checkpoint(*args, use_reentrant=False, context_fn=save_everything),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("case", ["plain", "norm, frequencies, axes"])
def test_autocast_and_checkpointing_change_no_bit(wrapper, case):
    function, _, tensors = build(case, dtype=torch.float32)
    grads = [torch.randn_like(x) for x in tensors[:2]]
    with ropekit.use_backend("torch"):
        expected = function(*tensors)
        expected_grads = torch.autograd.grad(expected, tensors, grads)
        outputs = WRAPPERS[wrapper](function, *tensors)
        torch.autograd.backward(outputs, grads)
    torch.testing.assert_close(outputs, expected, rtol=0, atol=0)
    torch.testing.assert_close([x.grad for x in tensors], expected_grads, rtol=0, atol=0)
