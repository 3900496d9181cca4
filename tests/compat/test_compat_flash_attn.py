import functools

import eager
import pytest
import torch
from eager import assert_same, randn
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from ropekit.compat import flash_attn


def rows_of(offsets, seq, device):
    return torch.as_tensor(offsets, device=device).reshape(-1, 1) + torch.arange(seq, device=device)


def assert_trains_alike(function, reference, x, inplace=True):
    x.requires_grad_()
    expected, given, grad = reference(x), x.clone(), torch.randn_like(x)
    kept = grad.clone()
    result = function(given)
    assert_same((result, given), (expected, expected if inplace else x))
    assert_same(torch.autograd.grad(result, x, grad), torch.autograd.grad(expected, x, kept))
    assert_same(grad, kept)
    given = x.detach().clone()
    result = function(given)
    assert (result is given) == inplace
    assert_same(result, expected)


@pytest.mark.parametrize(
    ("seq", "offsets", "interleaved", "inplace"),
    [(5, 3, False, False), (5, [4, 0], True, True), (1, [8, 2], False, False)],
)
def test_apply_rotary_emb(device, seq, offsets, interleaved, inplace):
    (cos, sin), rows = randn(device, 2, 9, 4), rows_of(offsets, seq, device)
    offsets = offsets if isinstance(offsets, int) else torch.tensor(offsets, dtype=torch.int32, device=device)
    assert_trains_alike(
        lambda x: flash_attn.apply_rotary_emb(x, cos, sin, interleaved, inplace, offsets),
        lambda x: eager.rotate_once(x, cos[rows], sin[rows], not interleaved),
        randn(device, 2, seq, 3, 16),
        inplace,
    )


@pytest.mark.parametrize(
    ("offsets", "rows", "inplace"), [(2, [2, 3, 2, 3, 4], False), ([6, 5, 1], [6, 7, 1, 2, 3], True)]
)
def test_packed_sequences_with_an_empty_one(device, offsets, rows, inplace):
    (cos, sin), cu_seqlens = randn(device, 2, 9, 4), torch.tensor([0, 2, 2, 5], dtype=torch.int32, device=device)
    offsets = offsets if isinstance(offsets, int) else torch.tensor(offsets, device=device)
    assert_trains_alike(
        lambda x: flash_attn.apply_rotary_emb(x, cos, sin, False, inplace, offsets, cu_seqlens, 3),
        lambda x: eager.rotate_once(x, cos[rows], sin[rows]),
        randn(device, 5, 3, 16),
        inplace,
    )


@pytest.mark.parametrize("own_k_tables", [False, True])
def test_qkv(device, own_k_tables):
    cos, sin, cos_k, sin_k = randn(device, 4, 5, 4)
    k_tables = (cos_k, sin_k) if own_k_tables else ()

    def reference(qkv):
        q, k, v = qkv.unbind(2)
        return torch.stack([eager.rotate_once(q, cos, sin), eager.rotate_once(k, *(k_tables or (cos, sin))), v], 2)

    qkv = randn(device, 2, 5, 3, 2, 16)
    assert_trains_alike(lambda qkv: flash_attn.apply_rotary_emb_qkv_(qkv, cos, sin, *k_tables), reference, qkv)


def test_grouped_qkv():
    (cos, sin), offsets = randn("cpu", 2, 9, 4), torch.tensor([1, 4])
    rows = rows_of(offsets, 5, "cpu")
    assert_trains_alike(
        lambda qkv: flash_attn.apply_rotary_emb_qkv_(qkv, cos, sin, None, None, True, offsets, num_heads_q=4),
        lambda qkv: torch.cat([eager.rotate_once(qkv[:, :, :6], cos[rows], sin[rows], False), qkv[:, :, 6:]], 2),
        randn("cpu", 2, 5, 8, 16),
    )


def test_kv(device):
    cos, sin = randn(device, 2, 9, 4)
    assert_trains_alike(
        lambda kv: flash_attn.apply_rotary_emb_kv_(kv, cos, sin, seqlen_offsets=4),
        lambda kv: torch.stack([eager.rotate_once(kv[:, :, 0], cos[4:], sin[4:]), kv[:, :, 1]], 2),
        randn(device, 2, 5, 2, 2, 16),
    )


def test_in_place_calls_train_on_a_leaf_and_on_slices_of_a_projection():
    cos, sin = randn("cpu", 2, 5, 4)
    leaf = randn("cpu", 2, 5, 4, 16).requires_grad_()
    grad = torch.randn_like(leaf)
    expected = torch.autograd.grad(eager.rotate_once(leaf, cos, sin), leaf, grad)
    both = leaf.clone()
    parts = [flash_attn.apply_rotary_emb(x, cos, sin, inplace=True) for x in (both[:, :, :2], both[:, :, 2:])]
    assert_same(torch.autograd.grad(torch.cat(parts, 2), leaf, grad), expected)
    assert_same(torch.autograd.grad(flash_attn.apply_rotary_emb(leaf, cos, sin, inplace=True), leaf, grad), expected)


CUTS = {
    "split": lambda y: y.unflatten(-1, (6, 8)).split(2, dim=2),
    "chunk": lambda y: [part.unflatten(-1, (2, 8)) for part in y.chunk(3, -1)],
    "unbind": lambda y: y.unflatten(-1, (3, 2, 8)).unbind(2),
}


def selectively(policy):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return lambda function: functools.partial(checkpoint, function, use_reentrant=False, context_fn=contexts)


WAYS = {
    "eager": lambda function: function,
    "compiled": functools.partial(torch.compile, backend="aot_eager", fullgraph=True),
    "checkpointed": lambda function: functools.partial(checkpoint, function, use_reentrant=False),
    "saving matmuls": selectively([torch.ops.aten.mm.default]),
    "saving all but views": selectively(lambda _, function, *args, **kwargs: not function.is_view),
}


def assert_trains_on_pieces(way, pieces, rotate, reference):
    torch.compiler.reset()
    x, weight = torch.randn(2, 5, 12), (0.3 * torch.randn(12, 48)).requires_grad_()

    def loss(rotate, weight):
        q, k, v = rotate(*pieces(x @ weight))
        return (q * k * v).square().sum()

    result, expected = WAYS[way](lambda weight: loss(rotate, weight))(weight), loss(reference, weight)
    assert_close(result, expected)
    assert_close(torch.autograd.grad(result, weight), torch.autograd.grad(expected, weight))


def on_q_and_k(function, *arguments, **options):
    return lambda q, k, v: (*[function(x, *arguments, **options) for x in (q, k)], v)


def assert_rotates_q_and_k(way, pieces):
    cos, sin = torch.randn(2, 5, 4)
    in_place = on_q_and_k(flash_attn.apply_rotary_emb, cos, sin, inplace=True)
    assert_trains_on_pieces(way, pieces, in_place, on_q_and_k(eager.rotate, cos, sin))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("cut", CUTS)
def test_in_place_calls_train_on_the_pieces_of_one_projection(cut, way):
    assert_rotates_q_and_k(way, CUTS[cut])


class Doubled(torch.autograd.Function):
    """Like a fused linear layer, it returns a view. Its backward needs its result."""

    @staticmethod
    def forward(ctx, y):
        ctx.save_for_backward(result := (2 * y).exp().flatten().view(y.shape))
        return result

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


@pytest.mark.parametrize(("way", "activation"), [("eager", "tanh"), ("compiled", "tanh"), ("eager", "own")])
def test_pieces_of_a_result_that_the_backward_needs(way, activation):
    function = torch.tanh if activation == "tanh" else lambda y: Doubled.apply(y / 20)
    assert_rotates_q_and_k(way, lambda y: CUTS["chunk"](function(y)))


def test_what_checkpointing_would_get_wrong_is_refused():
    with pytest.raises(RuntimeError, match="checkpointed activation"):
        assert_rotates_q_and_k("checkpointed", lambda y: CUTS["chunk"](y.tanh()))
    x, (cos, sin) = torch.randn(2, 5, 4, 8, requires_grad=True), torch.randn(2, 5, 4)
    saving_everything = selectively(lambda *args, **kwargs: CheckpointPolicy.MUST_SAVE)
    with pytest.raises(RuntimeError, match="recompute views"):
        saving_everything(lambda x: flash_attn.apply_rotary_emb((x * 1)[:, :, :2], cos, sin, inplace=True))(x)


@pytest.mark.parametrize("way", ["eager", "compiled", "saving matmuls"])
@pytest.mark.parametrize("cut", CUTS)
def test_a_piece_is_overwritten_in_training_as_in_serving(cut, way):
    torch.compiler.reset()
    (cos, sin), x = torch.randn(2, 5, 4), torch.randn(2, 5, 48, requires_grad=True)

    def overwritten(x):
        y = x * 1
        q = CUTS[cut](y)[0]
        return flash_attn.apply_rotary_emb(q, cos, sin, inplace=True), q.detach() * 1, y.detach() * 1

    assert_same(WAYS[way](overwritten)(x), overwritten(x.detach()))


@pytest.mark.parametrize("way", ["eager", "compiled"])
@pytest.mark.parametrize("used", ["the piece", "the piece, before", "the whole", "the projection", "both"])
def test_a_gradient_that_would_miss_a_pieces_rotation_raises(used, way):
    torch.compiler.reset()
    (cos, sin), x = torch.randn(2, 5, 4), torch.randn(2, 5, 48, requires_grad=True)

    def loss(x):
        y = x * 1
        qkv = y.unflatten(-1, (3, 2, 8))
        q = qkv.unbind(2)[0]
        before = q.square()
        result = flash_attn.apply_rotary_emb(q, cos, sin, inplace=True)
        uses = {"the piece": q, "the piece, before": before, "the whole": qkv, "the projection": y, "both": q + result}
        return uses[used].square().sum()

    with pytest.raises(RuntimeError, match="only the tensor that it returned"):
        WAYS[way](loss)(x).backward()


def test_pieces_take_several_backward_passes_and_one_through_v_alone():
    (cos, sin), x = torch.randn(2, 5, 4), torch.randn(2, 5, 48, requires_grad=True)
    results = on_q_and_k(flash_attn.apply_rotary_emb, cos, sin, inplace=True)(*CUTS["split"](x * 1))
    for pair in [*zip(results, on_q_and_k(eager.rotate, cos, sin)(*CUTS["split"](x)), strict=True)] * 2:
        assert_close(*[torch.autograd.grad(y.square().sum(), x, retain_graph=True) for y in pair])


@pytest.mark.filterwarnings("ignore::ropekit.SlowPathWarning")
def test_pieces_under_torch_func():
    (cos, sin), x = torch.randn(2, 5, 4), torch.randn(2, 5, 48)

    def gradient(rotate):
        return torch.func.grad(lambda x: torch.stack(rotate(*CUTS["split"](x * 1))).prod(0).sum())(x)

    in_place = on_q_and_k(flash_attn.apply_rotary_emb, cos, sin, inplace=True)
    assert_close(gradient(in_place), gradient(on_q_and_k(eager.rotate, cos, sin)))


def test_a_piece_that_enters_a_compiled_function_is_refused_unwritten():
    torch.compiler.reset()
    (cos, sin), x = torch.randn(2, 5, 4), torch.randn(2, 5, 48, requires_grad=True)
    y = x * 1
    with pytest.raises(RuntimeError, match="cut outside the compiled function"):
        WAYS["compiled"](flash_attn.apply_rotary_emb)(CUTS["split"](y)[0], cos, sin, inplace=True)
    assert_same(y, x)


class OnPieces(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.rotary = torch.nn.Linear(8, 48), flash_attn.RotaryEmbedding(8, scale_base=64)

    def forward(self, x):
        q, kv, rest = self.linear(x).unflatten(-1, (6, 8)).split([1, 2, 3], 2)
        return *self.rotary(q, kv.unflatten(2, (2, 1))), rest * 1


@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.parametrize("strict", [False, True])
def test_xpos_on_pieces_is_exported_for_training_and_serving(strict):
    model, x = OnPieces(), torch.randn(2, 5, 8)
    program = torch.export.export(model, (x,), strict=strict)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(program.module()(x), model(x))
    with torch.no_grad():
        assert_close(program.run_decompositions().module()(x), model(x))


OVERWRITTEN = {
    "itself": lambda y: y,
    "reshaped": lambda y: y.view(2, 5, 3, 16),
    "slice": lambda y: y[:, :, 1:4],
    "transposed": lambda y: y.transpose(2, 3),
}


@pytest.mark.parametrize("way", ["eager", "compiled", "saving matmuls"])
@pytest.mark.parametrize("view", OVERWRITTEN)
def test_the_overwritten_tensor_and_what_it_views_carry_the_gradient(view, way):
    torch.compiler.reset()
    (cos, sin), x = torch.randn(2, 5, 2), torch.randn(2, 5, 6, 8)
    weight, mix = torch.randn(8, 8, requires_grad=True), torch.randn(2, 5, 6, 8)

    def loss(rotate, weight):
        y = x @ weight
        q, earlier = OVERWRITTEN[view](y), y.flatten()
        rotate(q)
        return q.sin().sum() + (y * mix).sum() + earlier.cos().sum()

    result = WAYS[way](lambda w: loss(lambda q: flash_attn.apply_rotary_emb(q, cos, sin, inplace=True), w))(weight)
    expected = loss(lambda q: q.copy_(eager.rotate(q.clone(), cos, sin)), weight)
    assert_close(*[(y, torch.autograd.grad(y, weight)) for y in (result, expected)], rtol=1e-4, atol=1e-4)


def test_a_view_from_an_autograd_function_trains_through_the_result_or_raises():
    (cos, sin), linear, x = torch.randn(2, 5, 4), torch.nn.Linear(8, 8), torch.randn(2, 5, 3, 8, requires_grad=True)
    expected = eager.rotate(linear(x), cos, sin)
    linear.register_full_backward_hook(lambda *_: None)
    q = linear(x)
    result = flash_attn.apply_rotary_emb(q, cos, sin, inplace=True)
    assert_close(*[(y, torch.autograd.grad(y.square().sum(), x)) for y in (result, expected)])
    with pytest.raises(RuntimeError, match="modified inplace"):
        q.sum()


@pytest.mark.parametrize("way", ["eager", "compiled", "saving matmuls"])
def test_the_layer_trains_on_pieces_for_q_and_kv(way):
    layer, tables = (
        flash_attn.RotaryEmbedding(8),
        eager.table(torch.arange(5), eager.frequencies(8)).float().chunk(2, -1),
    )

    def rotate(q, kv):
        q, kv = layer(q, kv.unflatten(2, (2, 2)))
        return q, *kv.unbind(2)

    assert_trains_on_pieces(
        way,
        lambda y: y.unflatten(-1, (6, 8)).split([2, 4], 2),
        rotate,
        lambda q, kv: (eager.rotate(q, *tables), eager.rotate(kv[:, :, :2], *tables), kv[:, :, 2:]),
    )


@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_other_views_and_pieces_without_a_gradient_are_overwritten(way):
    (cos, sin), x = torch.randn(2, 5, 4), torch.randn(2, 5, 4, 8, requires_grad=True)

    def overwritten(x):
        y, plain = x * 1, x.detach() * 1
        flash_attn.apply_rotary_emb(y[:, :, :2], cos, sin, inplace=True)
        flash_attn.apply_rotary_emb(plain.chunk(2, 2)[0], cos, sin, inplace=True)
        return y, plain

    expected = torch.cat([eager.rotate(x[:, :, :2], cos, sin), x[:, :, 2:]], 2)
    assert_same(WAYS[way](overwritten)(x), (expected, expected))


def test_a_projection_that_checkpointing_kept_is_not_rotated_twice():
    cos, sin = torch.randn(2, 5, 4)
    assert_trains_on_pieces(
        "saving matmuls",
        lambda y: [y.unflatten(-1, (3, 2, 8))],
        lambda qkv: flash_attn.apply_rotary_emb_qkv_(qkv, cos, sin).unbind(2),
        lambda qkv: (*[eager.rotate(qkv[:, :, i], cos, sin) for i in (0, 1)], qkv[:, :, 2]),
    )


def test_overwriting_a_saved_activation_raises_instead_of_giving_a_wrong_gradient():
    saved = torch.randn(2, 5, 4, 16, requires_grad=True).tanh()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        flash_attn.apply_rotary_emb(saved, *torch.randn(2, 5, 4), inplace=True).sum().backward()


@pytest.mark.parametrize("scale_base", [None, 4])
@pytest.mark.parametrize("kv_seq", [5, 3])
def test_layer(scale_base, kv_seq):
    layer = flash_attn.RotaryEmbedding(8, 100, scale_base=scale_base)
    with torch.inference_mode():  # Its tables must still serve the training step below.
        layer(torch.randn(1, 2, 3, 1, 16), max_seqlen=8)
    cos, sin = eager.table(torch.arange(2, 7), eager.frequencies(8, 100)).chunk(2, -1)
    scale = 1 if scale_base is None else ((torch.arange(0, 8, 2) + 3.2) / 11.2) ** (torch.arange(-2, 3)[:, None] / 4)
    q, kv = torch.randn(2, 5, 2, 16, requires_grad=True), torch.randn(2, kv_seq, 2, 2, 16, requires_grad=True)
    k = eager.rotate_once(kv[:, :, 0], (cos / scale)[:kv_seq], (sin / scale)[:kv_seq])
    expected = eager.rotate_once(q, cos * scale, sin * scale), torch.stack([k, kv[:, :, 1]], 2)
    results, grads = layer(q.clone(), kv.clone(), 2), [torch.randn_like(x) for x in expected]
    assert_close(results, expected)
    assert_close(torch.autograd.grad(results, (q, kv), grads), torch.autograd.grad(expected, (q, kv), grads))
    if kv_seq == 5:
        qkv = layer(torch.cat([q[:, :, None], kv], 2), seqlen_offset=torch.tensor([2, 2]))
        assert_close((qkv[:, :, 0], qkv[:, :, 1:]), expected)
    assert not layer.state_dict()


def test_layers_tables_grow_and_follow_the_dtype():
    layer = flash_attn.RotaryEmbedding(8).to(torch.bfloat16)
    for offset, dtype in ((0, torch.bfloat16), (4095, torch.bfloat16), (4095, torch.float32)):
        qkv = randn("cpu", 1, 1, 3, 2, 8, dtype=dtype)
        tables = eager.table(torch.tensor([offset]), eager.frequencies(8)).to(dtype).chunk(2, -1)
        expected = eager.rotate_once(qkv[:, :, 0], *tables)
        assert_close(layer(qkv, seqlen_offset=offset)[:, :, 0], expected)


def packed(x, table, *cu_seqlens):
    flash_attn.apply_rotary_emb(x[0, :, 0], table, table, inplace=True, cu_seqlens=torch.tensor(cu_seqlens))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, t: flash_attn.apply_rotary_emb(x, t, t, inplace=True), ValueError, "x has shape"),
        (lambda x, t: flash_attn.apply_rotary_emb_kv_(x, t, t), ValueError, "kv has shape"),
        (lambda x, t: flash_attn.apply_rotary_emb_qkv_(x.flatten(2, 3), t, t), ValueError, "num_heads_q is None"),
        (lambda x, t: flash_attn.apply_rotary_emb_qkv_(x, t, t, seqlen_offsets=5), IndexError, "9 rows"),
        (
            lambda x, t: flash_attn.apply_rotary_emb_qkv_(x, t, t, seqlen_offsets=torch.tensor([0, 5])),
            IndexError,
            "9 rows",
        ),
        (
            lambda x, t: flash_attn.apply_rotary_emb_qkv_(x, t, t, seqlen_offsets=torch.tensor([0])),
            ValueError,
            "each seq",
        ),
        (lambda x, t: flash_attn.apply_rotary_emb_qkv_(x, t, t, t, t[:, :2]), ValueError, "sin has shape"),
        (
            lambda x, t: flash_attn.apply_rotary_emb_qkv_(x, t, t, t[:6], t[:6], False, torch.tensor([0, 4])),
            IndexError,
            "6 rows",
        ),
        (lambda x, t: flash_attn.apply_rotary_emb_qkv_(x, t.requires_grad_(), t), RuntimeError, "requires grad"),
        (lambda x, t: flash_attn.RotaryEmbedding(8)(x, seqlen_offset=torch.tensor([0, 1])), ValueError, "max_seqlen"),
        (lambda x, t: packed(x, t, 0, 4, 2), ValueError, "cu_seqlens must not fall"),
        (lambda x, t: packed(x, t, 0, 6), ValueError, "the 5 tokens"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(call, error, message):
    qkv = randn("cpu", 2, 5, 3, 2, 16)
    before = qkv.clone()
    with pytest.raises(error, match=message):
        call(qkv, randn("cpu", 9, 4))
    assert_same(qkv, before)
