"""Whatever a model's code does, and whatever is done to it later, the patched model behaves as the stock one."""

import collections
import contextlib
import copy
import functools
import gc
import pickle
import sys
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.utils import checkpoint
from watching import kernel_calls

import ropekit
from ropekit.patching import modules, segment

pytestmark = pytest.mark.filterwarnings("ignore::ropekit.SlowPathWarning", "ignore:ropekit.patch changed nothing")

THIS_FILE, HEADS, WIDTH = sys.modules[__name__], 2, 8
EVENTS, KNOBS = [], {"gain": 1.0}


@pytest.fixture(autouse=True)
def without_compiling_kernels():
    with ropekit.use_backend("torch"):
        yield


def swap(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def rotate(x, cos, sin):
    return x * cos + swap(x) * sin


def heads(x):
    return x.unflatten(-1, (HEADS, WIDTH)).transpose(1, 2)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.linspace(0.5, 2, WIDTH) + torch.rand(WIDTH)), 1e-5

    def forward(self, x):
        return self.weight * (x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt())


class Layer(nn.Module):
    def __init__(self, norm=Norm, **parts):
        super().__init__()
        self.wq, self.wk, self.wv = (nn.Linear(HEADS * WIDTH, HEADS * WIDTH) for _ in range(3))
        self.q_norm, self.k_norm = norm(), norm()
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, cos, sin):
        q = self.q_norm(heads(self.wq(x)))
        k = self.k_norm(heads(self.wk(x)))
        v = heads(self.wv(x))
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        return F.scaled_dot_product_attention(q, k, v)


class Opaque(nn.Module):
    """No trace can follow it."""

    def __init__(self, function=lambda self, x: x):
        super().__init__()
        self.function, self.count = function, 0
        self.register_buffer("seen", torch.ones(1))

    def forward(self, *args):
        EVENTS.append("called")
        return self.function(self, *args)


def having(base, forward):
    return type(base.__name__, (base,), {"forward": forward})


def arguments(tokens=5, batch=3, dtype=torch.float32):
    generator = torch.Generator().manual_seed(tokens)
    x = torch.randn(batch, tokens, HEADS * WIDTH, generator=generator)
    angles = torch.randn(tokens, WIDTH // 2, generator=generator).repeat(1, 2)
    return [each.to(dtype) for each in (x, angles.cos(), angles.sin())]


def step(model, *more, **sizes):
    """Outputs, gradients, events, and the next random number."""
    EVENTS.clear()
    model.zero_grad()
    given = [each.requires_grad_() for each in arguments(**sizes)]
    outputs = model(*[each.clone() for each in given], *more)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    learning = [each for each in outputs if getattr(each, "requires_grad", False)]
    sum((each * torch.randn(each.shape)).sum() for each in learning).backward()
    gradients = [each.grad for each in (*given, *model.parameters())]
    return (
        outputs,
        len(learning),
        gradients,
        [EVENTS.count("called"), *[e for e in EVENTS if e != "called"]],
        torch.rand(1),
    )


def inference(model, *more, **sizes):
    with torch.no_grad():
        return model(*arguments(**sizes), *more)


def compiled(model):
    torch.compiler.reset()
    return inference(torch.compile(model, backend="aot_eager"))


def agree(build, change=lambda model: None, run=step, tolerance=1e-4, **options):
    """A stock and a patched model each run once, and twice more after `change`, which may give a context."""
    histories = []
    for is_patched in (False, True):
        torch.manual_seed(0)
        model = build()
        report = is_patched and ropekit.patch(model, **options)
        history, context = [run(model)], change(model)
        with context if isinstance(context, contextlib.AbstractContextManager) else contextlib.nullcontext():
            histories.append([*history, run(model), run(model)])
    torch.testing.assert_close(histories[1], histories[0], atol=tolerance, rtol=tolerance)
    return model, report


def launches(model, run=inference):
    with kernel_calls() as calls:
        run(model)
    return calls


def cases(holder):
    functions = {name: each for name, each in vars(holder).items() if not name.startswith("_")}
    return pytest.mark.parametrize("case", functions.values(), ids=functions)


@pytest.mark.parametrize("norm", [Norm, lambda: nn.RMSNorm(WIDTH), lambda: nn.LayerNorm(WIDTH)])
def test_the_plain_layer_fuses(norm):
    model, report = agree(lambda: Layer(norm), nn.Module.eval)
    assert report.fused == [""]
    assert launches(model) == ["norm"]


class NormsThatDoMore:
    def detach(self, x):
        return self.weight * x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt().detach()

    def clamp(self, x):
        return Norm.forward(self, x.clamp(max=0.5))

    def dropout(self, x):
        return F.dropout(Norm.forward(self, x), 0.5, not self.training)

    def count(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        EVENTS.append(self.calls)
        return Norm.forward(self, x)

    def all_reduce(self, x):
        mean = x.square().mean(-1, keepdim=True)
        if dist.is_initialized():
            dist.all_reduce(mean)
        return self.weight * x * (mean + self.eps).rsqrt()

    def branch_on_the_length(self, x):
        return Norm.forward(self, x) if x.shape[2] < 7 else x

    def branch_on_a_value(self, x):
        return Norm.forward(self, x) if x.sum() > 0 else x

    def other_axis_of_a_second_cast(self, x):
        return x.float() * (x.float().square().mean(2, keepdim=True) + self.eps).rsqrt()

    def rounded_statistic_of_a_second_cast(self, x):
        return x.float() * (x.float().bfloat16().square().mean(-1, keepdim=True) + self.eps).rsqrt()

    def whole_numbers_as_weight(self, x):
        return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * (1 + self.weight).to(torch.int32)


@cases(NormsThatDoMore)
def test_a_norm_that_does_more(case):
    def change(model):
        model.eval()
        return mock.patch.multiple(dist, is_initialized=lambda: True, all_reduce=lambda x: x.mul_(2))

    agree(lambda: Layer(having(Norm, case)), change, lambda model: [step(model, tokens=n) for n in (5, 9)])


def test_a_layer_without_norms_does_not_speak_for_one_with_them():
    def forward(self, x, cos, sin):
        q = self.q_norm(heads(x)) if self.has_norm else heads(x)
        return rotate(q, cos, sin)

    cls = having(Layer, forward)
    assert ropekit.patch(nn.ModuleList([cls(has_norm=False), cls(has_norm=True)])).fused == ["1"]


def test_patch_runs_none_of_the_model():
    class Noisy:
        def __get__(self, owner, cls):
            return torch.rand(WIDTH)

    def forward(self, x):
        return F.rms_norm(x, (WIDTH,), self.noise)

    model = Layer(type("Norm", (Norm,), {"forward": forward, "noise": Noisy()}), wv=Opaque())
    model.wk.register_forward_hook(lambda *_: EVENTS.append(1))
    EVENTS.clear()
    before = torch.get_rng_state()
    ropekit.patch(model)
    assert not EVENTS
    assert torch.equal(torch.get_rng_state(), before)


@contextlib.contextmanager
def replaced(owner, name, value):
    old = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, old)


class Middle(Norm):
    pass


class Inheriting(Middle):
    def forward(self, x):
        return super().forward(x)


class WithKnobs(Layer):
    def forward(self, x, cos, sin, scale=1.0):
        q, k = self.q_norm(heads(self.wq(x))), self.k_norm(heads(self.wk(x)))
        q, k = (rotate(each, cos * KNOBS["gain"], sin) for each in (q, k))
        return q @ k.mT * scale


class LaterChanges:
    def one_norms_eps(model):
        model.k_norm.eps = 0.5

    def another_norm(model):
        model.k_norm = nn.Tanh()

    def hook(model):
        model.q_norm.register_forward_hook(lambda module, given, result: result + 1)

    def backward_hook(model):
        model.q_norm.register_full_backward_hook(lambda module, given, result: (given[0] * 2,))

    def hook_on_all_modules(model):
        return nn.modules.module.register_module_forward_hook(lambda module, given, result: result * 2)

    def parametrization(model):
        parametrize.register_parametrization(model.q_norm, "weight", nn.Softplus())

    def frozen_keys(model):
        model.wk.requires_grad_(False)

    def helper(model):
        return replaced(THIS_FILE, "swap", lambda x: x.flip(-1))

    def code_of_a_helper(model):
        return replaced(swap, "__code__", (lambda x: -x).__code__)

    def code_of_forward(model):
        return replaced(WithKnobs.forward, "__code__", Layer.forward.__code__)

    def default_of_forward(model):
        return replaced(WithKnobs.forward, "__defaults__", (3.0,))

    def global_setting(model):
        return replaced(THIS_FILE, "KNOBS", {"gain": 2.0})

    def method_between_two_classes(model):
        return mock.patch.object(Middle, "forward", lambda self, x: x)

    def call_of_the_norms_class(model):
        return mock.patch.object(Middle, "__call__", lambda self, x: x)

    def class_on_top(model):
        assert type(model).forward is WithKnobs.forward
        model.__class__ = having(WithKnobs, lambda self, *given: WithKnobs.forward(self, *given) + 1)

    def sparse_weight(model):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model.wk.weight = nn.Parameter(model.wk.weight.detach().to_sparse_csr(), requires_grad=False)


@cases(LaterChanges)
def test_a_change_after_patch(case):
    run = step if case is not LaterChanges.sparse_weight else lambda model: inference(model, batch=1)
    assert agree(lambda: WithKnobs(Inheriting), case, run)[1].fused


class Forwards:
    def list_of_the_module(self, x, cos, sin):
        q = rotate(x.view(3, 2, 5, 8), cos, sin)
        notes = self.notes
        k = rotate(q, cos, sin)
        notes.append(1)
        return k, len(self.notes)

    def list_in_a_variable(self, x, cos, sin):
        notes = sorted([])
        q = rotate(heads(x), cos, sin)
        same = notes
        k = rotate(q, cos, sin)
        same.append(q.sum().item())
        return k, len(notes)

    def two_names_for_a_list(self, x, cos, sin):
        first = second = [rotate(heads(x), cos, sin)]
        first.extend([x])
        return tuple(second)

    def set_in_a_variable(self, x, cos, sin):
        seen = set()
        q = rotate(heads(x), cos, sin)
        seen.add(1)
        return rotate(q, cos, sin), len(seen)

    def iterator(self, x, cos, sin):
        tables = iter((cos, sin))
        return rotate(heads(x), *tables)

    def default_of_an_inner_function(self, x, cos, sin):
        def inner(q, sin=sin):
            return rotate(q, cos, sin)

        sin = torch.erf(sin)
        return inner(heads(x)), sin

    def leaving_a_loop(self, x, cos, sin):
        q = heads(x)
        while True:
            q = rotate(q, cos, sin)
            k = rotate(q, cos, sin)
            if EVENTS.count(0) == 0:
                break
            q = None
        return q, k

    def handler(self, x, cos, sin):
        q = heads(x)
        try:
            q = rotate(q, cos, sin)
            q = rotate(q, cos[:2], sin[:2])
        except RuntimeError:
            EVENTS.append(0)
        return q

    def suppressed_error(self, x, cos, sin):
        q = heads(x)
        with contextlib.suppress(RuntimeError):
            q = rotate(q, cos, sin)
            q = rotate(q, cos[:2], sin[:2])
        return q

    def walrus(self, x, cos, sin):
        return (q := heads(x) * 2) * cos + swap(q) * sin, q

    def own_variables(self, x, cos, sin):
        q = rotate(heads(x), cos, sin)
        return rotate(q, cos, sin), locals()["q"], len(locals())

    def rounds_of_a_loop_are_freed(self, x, cos, sin):
        q, alive = heads(x).detach(), weakref.WeakSet()
        for _ in range(6):
            q = rotate(q, cos.detach(), sin.detach())
            alive.add(q.untyped_storage())
        return q + heads(x), len(alive)

    def text_that_looks_like_a_variable(self, x, cos, sin):
        return rotate(heads(x), cos, sin if self.label == "part a_1" else -sin)

    def rotations_that_cross(self, x, cos, sin):
        q, k = rotate(heads(self.wq(x)), cos, sin), rotate(heads(self.wk(x)), sin, cos)
        return rotate(q, sin, cos), rotate(k, cos, sin)

    def write_to_the_result(self, x, cos, sin):
        q, k = rotate(self.q_norm(heads(x)), cos, sin), rotate(self.k_norm(heads(x)), cos, sin)
        q.mul_(2).relu_()
        k[0].zero_()
        return q, k

    def write_to_what_was_cloned(self, x, cos, sin):
        q = heads(x)
        q[:, :, 1:] = rotate(q[:, :, 1:].clone(), cos[1:].clone(), sin[1:])
        cos.zero_()
        return q

    def mistake_in_a_branch_not_taken(self, x, cos, sin):
        return rotate(F.rms_norm(heads(x), WIDTH) if x.shape[0] > 100 else heads(x), cos, sin)

    def unused_keys(self, x, cos, sin):
        q, k = rotate(self.q_norm(heads(self.wq(x))), cos, sin), rotate(self.k_norm(heads(self.wk(x))), cos, sin)
        EVENTS.append(k.sum().item())
        return q

    def keys_without_gradient(self, x, cos, sin):
        cos, sin = cos.data, sin.data
        return rotate(heads(x), cos, sin), rotate(heads(x.detach()), cos, sin)

    def size_from_values(self, x, cos, sin):
        counts = torch.randint(1, 9, (3,))
        q = rotate(heads(x), cos, sin)
        size = torch.repeat_interleave(counts).shape[0]
        return rotate(q, cos, sin), size

    def matrices_that_shear(self, x, cos, sin):
        cos, sin = cos[:, :4], sin[:, :4]
        table = torch.stack([cos, 1 - sin, sin, cos], -1).unflatten(-1, (2, 2))
        pairs = heads(x).unflatten(-1, (-1, 1, 2))
        return (table[..., 0] * pairs[..., 0] + table[..., 1] * pairs[..., 1]).flatten(-2)


@cases(Forwards)
def test_python_in_forward(case):
    agree(lambda: having(Layer, case)(notes=[], label="part a_1"))


def _grow(self, x):
    self.seen = torch.cat([self.seen, self.seen + 1])
    self.count += 1
    return x


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Opaque()

    def forward(self, x):
        return self.inner(x).relu()


class CallsBetweenNormAndRotation:
    def overwrites_its_argument(self, x, cos, sin):
        q = self.q_norm(heads(self.wq(x)))
        twice, wide = x * 2, x.double()
        v = self.overwrite(x)
        return rotate(q, cos, sin), v, twice, wide

    def replaces_its_buffer(self, x, cos, sin):
        q = self.q_norm(heads(self.wq(x)))
        old, size = self.grow.seen, self.grow.seen.shape[0]
        v = self.grow(x)
        return rotate(q, cos, sin), v, old, size, self.grow.seen

    def counts(self, x, cos, sin):
        q = self.q_norm(heads(self.wq(x)))
        before = self.grow.count
        v = self.grow(x)
        return rotate(q, cos * self.grow.count, sin), v, before

    def precedes_a_field_named_like_a_method(self, x, cos, sin):
        settings = types.SimpleNamespace(flip=False)
        q = self.q_norm(heads(self.wq(x)))
        v = self.grow(x)
        return rotate(q, cos, -sin if settings.flip else sin), v

    def fills_a_list(self, x, cos, sin):
        q = self.q_norm(heads(self.wq(x)))
        found = []
        self.fill(found)
        return rotate(q, cos, sin), len(found)

    def is_inside_another(self, x, cos, sin):
        q = self.q_norm(heads(x))
        v = self.wrapper(cos)
        return rotate(q, cos, sin), v


@cases(CallsBetweenNormAndRotation)
def test_a_call_that_cannot_be_traced(case):
    def build():
        overwrite, fill = Opaque(lambda self, x: x.detach().add_(1)), Opaque(lambda self, found: found.append(1))
        return having(Layer, case)(overwrite=overwrite, grow=Opaque(_grow), fill=fill, wrapper=Wrapper())

    agree(build, run=inference)


def test_a_hook_changes_what_a_later_step_reads():
    def build():
        model = Layer()
        model.wk.register_forward_hook(lambda _, given, result: setattr(model.k_norm, "eps", result.sum().abs().item()))
        return model

    agree(build, run=lambda model: [inference(model, tokens=n) for n in (3, 4)])


def test_adapters_leave_the_norms_fused_and_copy_no_projection():
    model, _ = agree(lambda: Layer(wq=Opaque(), wv=Opaque()))
    copied = []
    with mock.patch.object(torch.Tensor, "clone", lambda x: copied.append(x.shape) or torch.clone(x)):
        assert launches(model) == ["norm"]
    assert model.wk.weight.shape not in copied


class WithoutAutocast:
    def returns(self, x, cos, sin):
        def exactly():
            with torch.autocast("cpu", enabled=False):
                return self.wq(x)

        return rotate(heads(exactly()), cos, sin)

    def calls(self, x, cos, sin):
        with torch.autocast("cpu", enabled=False):
            q = rotate(heads(self.square(x)), cos, sin)
        return q


@cases(WithoutAutocast)
def test_a_block_without_autocast(case):
    square = Opaque(lambda self, x: x @ x[0].mT @ x[0])
    agree(lambda: having(Layer, case)(square=square), lambda _: torch.autocast("cpu", torch.bfloat16))


class UnderCompile:
    def dictionary(self, x, cos, sin):
        found, q = {"k": rotate(heads(x), cos, sin)}, rotate(heads(x), sin, cos)
        return found.pop("k"), q

    def kind_of_tensor(self, x, cos, sin):
        return rotate(heads(x), cos, sin if isinstance(self.wq.weight, nn.Parameter) else -sin)

    matrices_that_shear = Forwards.matrices_that_shear


@cases(UnderCompile)
def test_compiled(case):
    torch.manual_seed(0)
    model = having(Layer, case)()
    want = inference(model)
    ropekit.patch(model)
    torch.testing.assert_close(compiled(model), want)


def test_a_change_between_compiled_calls():
    model = Layer()
    stock, fast = copy.deepcopy(model), torch.compile(model, backend="eager")
    ropekit.patch(model)
    for stock.k_norm.eps in (1e-5, 0.5):
        model.k_norm.eps = stock.k_norm.eps
        torch.testing.assert_close(inference(fast), inference(stock))


def test_a_decorator_keeps_state_on_the_function():
    def counting(function):
        @functools.wraps(function)
        def wrapper(*args):
            function.calls += 1
            return function(*args) if args else never_set

        function.calls = 0
        return wrapper
        never_set = None

    def forward(self, x, cos, sin):
        return rotate(heads(x), cos, sin)

    _, report = agree(lambda: having(Layer, counting(forward))())
    assert (report.patched, forward.calls) == ([""], 3)


def test_an_axis_that_changes_from_call_to_call():
    def forward(self, x, cos, sin, axis):
        return rotate(x.view(2, 2, 2, WIDTH), cos.unsqueeze(axis), sin.unsqueeze(axis))

    def run(model):
        return [inference(model, axis, tokens=2, batch=2) for axis in (0, 1, -3)]

    model, _ = agree(lambda: having(Layer, forward)(), run=run)
    assert launches(model, run) == ["plain"] * 3


def test_sizes_that_are_equal_by_chance():
    sizes = [(2, 2), (1, 1), (8, 8), (1, 8), (8, 1), (2, 3), (0, 2), (2, 0), (16, 2)]
    agree(Layer, run=lambda model: [step(model, batch=batch, tokens=tokens) for batch, tokens in sizes])


@pytest.mark.parametrize("kind", [collections.namedtuple("Tables", "cos sin"), collections.OrderedDict])
def test_tables_in_a_container_are_not_proved_at_every_call(kind):
    def forward(self, x, tables, first, second):
        return rotate(heads(x), tables[first], tables[second])

    x, cos, sin = arguments()
    given = x, kind(cos=cos, sin=sin), *(("cos", "sin") if issubclass(kind, dict) else (0, 1))
    ropekit.patch(model := having(Layer, forward)())
    model(*given)
    with mock.patch.object(segment, "matches", side_effect=AssertionError):
        torch.testing.assert_close(model(*given), rotate(heads(x), cos, sin))


def test_a_log_in_the_module_starts_no_new_search():
    def forward(self, x, cos, sin):
        q = self.q_norm(heads(x))
        self.notes.append(1)
        return rotate(q, cos, sin)

    ropekit.patch(model := having(Layer, forward)(notes=[]))
    with mock.patch.object(modules, "patched", side_effect=AssertionError):
        assert launches(model) == launches(model) == ["plain"]


def test_a_step_counter_does_not_use_up_the_searches():
    def forward(self, x, cos, sin):
        self.steps = self.steps + 1
        return rotate(heads(x), cos, -sin if self.training else sin)

    ropekit.patch(model := having(Layer, forward)(steps=0))
    for count in range(2 * modules.MAX_PROOFS):
        assert launches(model.train(count % 2 == 0)) == ["plain"]


def test_a_reason_quotes_the_models_own_words():
    def forward(self, x, cos, sin):
        q = self.q_norm(heads(x))
        x[0] = x[1] * 2
        return rotate(q, cos, sin)

    assert "`x[0] = ...` writes to a tensor" in ropekit.patch(having(Layer, forward)()).unfused[""]


def replica(module):
    """As `DataParallel` makes one."""
    twin = module._replicate_for_data_parallel()
    twin._modules = {name: replica(child) for name, child in module.named_children()}
    for name, parameter in module.named_parameters(recurse=False):
        setattr(twin, name, parameter * 2)
    return twin


def test_replicas_are_searched_once():
    model, _ = agree(Layer, run=lambda model: inference(replica(model)))
    gc.collect()
    with mock.patch.object(modules, "patched", side_effect=AssertionError):
        assert launches(replica(model)) == ["norm"]


class OwnState(Layer):
    def __getstate__(self):
        return "version 1", dict(vars(self))

    def __setstate__(self, state):
        vars(self).update(state[1])


class OwnCopy(Layer):
    def __copy__(self):
        vars(twin := object.__new__(OwnCopy)).update(vars(self))
        return twin


@pytest.mark.parametrize("cls", [Layer, OwnState, OwnCopy])
@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_with_its_own_state(copier, cls):
    def run(model):
        twin = copier(model)
        twin._modules = twin._modules | {"q_norm": Norm()}
        return inference(twin), inference(model)

    model, report = agree(cls, run=run)
    assert (launches(copier(model)), [*report.skipped]) == (([], [""]) if cls is OwnCopy else (["norm"], []))


def test_a_model_that_its_own_function_holds_is_freed():
    def forward(self, x, cos, sin):
        return self.rotate(heads(x), cos, sin)

    def build():
        model = having(Layer, forward)()
        model.rotate = lambda q, cos, sin: rotate(model.q_norm(q), cos, sin)
        return model

    alive = weakref.ref(agree(build)[0])
    gc.collect()
    assert alive() is None


def _save_products(context, op, *args, **kwargs):
    return op in (torch.ops.aten.addmm.default, torch.ops.aten.mul.Tensor)


class WaysToRun:
    def checkpoint(model):
        return step(having(nn.Module, lambda _, *given: checkpoint.checkpoint(model, *given, use_reentrant=False))())

    def selective_checkpoint(model):
        contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, _save_products)
        run = functools.partial(checkpoint.checkpoint, model, use_reentrant=False, context_fn=contexts)
        return step(having(nn.Module, lambda _, *given: run(*given))(), tokens=7)

    def per_sample_gradients(model):
        x, cos, sin = arguments()

        def loss(parameters, row):
            return torch.func.functional_call(model, parameters, (row[None], cos, sin)).square().sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)

    def second_derivative(model):
        x, cos, sin = arguments()
        (first,) = torch.autograd.grad(model(x.requires_grad_(), cos, sin).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.mean().square(), x)

    def threads(model):
        def run(tokens):
            with ropekit.use_backend("torch"):
                return inference(model, tokens=tokens)

        with ThreadPoolExecutor(4) as pool:
            return [*pool.map(run, range(11, 23))]

    def symbolic_trace(model):
        parent = having(nn.Module, lambda self, x, cos, sin: self.layer(x, cos, sin))()
        parent.layer = model
        return inference(torch.fx.symbolic_trace(parent))

    def meta_device(model):
        return copy.deepcopy(model).to("meta")(*[each.to("meta") for each in arguments()]).shape

    def float64(model):
        return step(model.double(), dtype=torch.float64)

    def wrong_tables(model):
        x, cos, sin = arguments()
        with pytest.raises(RuntimeError, match="must match the size"):
            model(x, cos[:2], sin[:2])


class Scores(Layer):
    def forward(self, x, cos, sin):
        q = self.q_norm(self.wq(x).unflatten(-1, (HEADS, WIDTH))).transpose(1, 2)
        k = self.k_norm(self.wk(x).unflatten(-1, (HEADS, WIDTH))).transpose(1, 2)
        return rotate(q, cos, sin) @ rotate(k, cos, sin).mT / 8


@cases(WaysToRun)
def test_a_way_to_run(case):
    assert agree(Scores, run=case, tolerance=1e-3)[1].fused


def test_export_with_a_length_that_varies():
    model, tokens = Scores(), torch.export.Dim("tokens")
    want = inference(model, tokens=9)
    ropekit.patch(model)
    program = torch.export.export(model, tuple(arguments()), dynamic_shapes=({1: tokens}, {0: tokens}, {0: tokens}))
    torch.testing.assert_close(inference(program.module(), tokens=9), want)


def test_patched_while_the_parameters_are_empty():
    model = Layer()
    want, state = inference(model), copy.deepcopy(model.state_dict())
    for parameter in model.parameters():
        parameter.data = torch.empty(0)
    ropekit.patch(model)
    for name, parameter in model.named_parameters():
        parameter.data = state[name]
    torch.testing.assert_close(inference(model), want)
    assert launches(model) == ["norm"]


def test_no_class_is_made_or_changed():
    class Own(Layer):
        pass

    before = dict(vars(Layer))
    assert ropekit.patch(model := Own()).fused
    assert (type(model), Own.__subclasses__(), dict(vars(Layer))) == (Own, [], before)
