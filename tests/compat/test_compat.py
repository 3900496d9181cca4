"""What holds for every adapter: it adds no work to a warm call, never waits for the device, and compiles."""

import pytest
import torch
from eager import assert_same, randn
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

from ropekit.compat import ascend, flash_attn, flashinfer, hf_rotary, kunlun, liger, lmdeploy, vllm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def calls(device):
    """Name -> a function and its arguments, of shapes whose kernels other tests compile too where that is easy."""
    torch.manual_seed(0)

    def new(*shape, dtype=torch.bfloat16):
        return randn(device, *shape, dtype=dtype)

    def ints(*values):
        return torch.tensor(values, device=device)

    positions, planes = ints(3, 0, 8, 5, 1), torch.randint(9, (3, 5), device=device)
    flat, heads = (new(5, 48), new(5, 16)), (new(5, 3, 16), new(5, 1, 16))
    batched, by_head = (new(1, 5, 3, 16), new(1, 5, 1, 16)), (new(2, 3, 5, 16), new(2, 1, 5, 16))
    table, table32, weights = new(9, 8), new(9, 8, dtype=torch.float32), (new(16), new(16))
    rows, tables, halves = (new(5, 8), new(5, 8)), (new(9, 4), new(9, 4)), (new(5, 3, 8), new(5, 3, 8))
    cache, scale = torch.zeros(3, 4, 20, dtype=torch.uint8, device=device), torch.ones(1, device=device)
    mla = (new(5, 3, 8), new(5, 8), new(5, 12))
    layer = vllm.RotaryEmbedding(16, 8, 9, 100, True, torch.bfloat16).to(device)
    mrope = vllm.MRotaryEmbedding(16, 8, 9, 100, True, torch.bfloat16, [2, 1, 1]).to(device)
    return {
        "vllm": (vllm.rotary_embedding, positions, *flat, 16, table, True),
        "vllm norm": (vllm.fused_qk_norm_rope, new(5, 80), 3, 1, 1, 16, 0.1, *weights, table, True, positions),
        "vllm mla": (
            vllm.concat_and_cache_mla_rope_fused,
            positions,
            *mla,
            table,
            False,
            positions,
            cache,
            "fp8",
            scale,
        ),
        "vllm layer": (layer, positions, *flat),
        "vllm mrope": (mrope.forward_native, planes, *flat),
        "lmdeploy": (lmdeploy.apply_rotary_pos_emb, *heads, *rows),
        "lmdeploy fused": (lmdeploy.fused_rotary_emb, *batched, positions[None], table32[0], 2.0),
        "ascend": (ascend.rope_forward_triton, *heads, *rows),
        "hub": (hf_rotary.apply_rotary, *halves, new(5, 1, 8), new(5, 1, 8), *halves, False),
        "hub transformers": (hf_rotary.apply_rotary_transformers, *by_head, new(1, 5, 16), new(1, 5, 16)),
        "kunlun": (kunlun.Split_Norm_Rope, new(5, 80), new(2, 1, 9, 8), *weights, positions, 9, 3, 1, 16, 0.5),
        "liger": (liger.liger_rotary_pos_emb, *by_head, new(1, 5, 16), new(1, 5, 16)),
        "flashinfer": (flashinfer.apply_llama31_rope_pos_ids, *heads, positions),
        "flashinfer table": (flashinfer.apply_rope_with_cos_sin_cache, positions, *flat, 16, table32),
        "flash-attn decode": (
            flash_attn.apply_rotary_emb_qkv_,
            new(5, 1, 3, 2, 16),
            *tables,
            None,
            None,
            False,
            positions,
        ),
        "liger mrope": (liger.liger_multimodal_rotary_pos_emb, *by_head, new(3, 2, 5, 16), new(3, 2, 5, 16), [2, 3, 3]),
        "flashinfer indptr": (flashinfer.apply_rope_inplace, *heads, ints(0, 2, 5), ints(7, 70)),
        "flashinfer fp8": (flashinfer.rope_quantize_fp8, *mla[:2], heads[0], flat[1], table32, positions),
        "flash-attn": (flash_attn.apply_rotary_emb, batched[0], *tables, False, False, 2),
        "flash-attn packed": (flash_attn.apply_rotary_emb, heads[0], *tables, False, True, 2, ints(0, 2, 5), 3),
    }


NAMES = list(calls("cpu"))
# These build positions, slots or slices of a table first.
PREPARE = {"liger mrope", "flashinfer indptr", "flashinfer fp8", "flash-attn", "flash-attn packed"}


def outcome(result, arguments):
    """All that a call returned or could have written."""
    tensors = [*(result if isinstance(result, tuple) else [result]), *arguments]
    return [x.float() for x in tensors if isinstance(x, torch.Tensor)]


def expected_outcome(name):
    function, *arguments = calls(DEVICE)[name]
    return outcome(function(*arguments), arguments)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in PREPARE])
def test_a_warm_call_runs_no_operator_but_its_results_allocation(name):
    if DEVICE == "cpu":
        pytest.importorskip("numba")
    function, *arguments = calls(DEVICE)[name]
    function(*arguments)
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as run:
        torch.zeros(1)
        function(*arguments)
    operators = [event.name for event in run.events() if event.name.startswith("aten::") and not event.cpu_parent]
    assert [operator for operator in operators if "empty" not in operator] == ["aten::zeros"]


@pytest.mark.parametrize("name", NAMES)
def test_no_value_is_read_on_the_host(name):
    def shapes(device):
        function, *arguments = calls(device)[name]
        return [x.shape for x in outcome(function(*arguments), arguments)]

    assert shapes("meta") == shapes(DEVICE)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_replays_in_a_cuda_graph(name):
    expected = expected_outcome(name)  # also the warm-up
    function, *arguments = calls(DEVICE)[name]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function(*arguments)
    graph.replay()
    assert_same(outcome(result, arguments), expected)


@pytest.mark.parametrize("name", NAMES)
def test_compiles_to_one_graph(name):
    torch.compiler.reset()
    function, *arguments = calls(DEVICE)[name]
    compiled = torch.compile(lambda: function(*arguments), backend="aot_eager", fullgraph=True)
    assert_same(outcome(compiled(), arguments), expected_outcome(name))


def test_compiled_calls_take_any_length_and_train():
    torch.compiler.reset()
    cos, sin = randn(DEVICE, 2, 9, 4, dtype=torch.float32)

    def step(qkv, positions):
        qkv = flash_attn.apply_rotary_emb_qkv_(qkv * 2, cos, sin)
        return flashinfer.apply_rope_pos_ids(qkv[0, :, 0], qkv[0, :, 1], positions, rope_scale=2.0, rope_theta=500.0)

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    for seq in (5, 7):
        qkv, positions = randn(DEVICE, 1, seq, 3, 2, 16, dtype=torch.float32), torch.arange(seq, device=DEVICE)
        results, expected = compiled(qkv.requires_grad_(), positions), step(qkv, positions)
        assert_close(results, expected)
        assert_close(*[torch.autograd.grad((q * k).sum() + q.sum(), qkv) for q, k in (results, expected)])


@pytest.mark.parametrize(
    "name",
    ["vllm mrope", "lmdeploy", "hub transformers", "kunlun", "liger", "flashinfer", "flashinfer table", "flash-attn"],
)
def test_a_call_that_returns_new_tensors_takes_inputs_that_need_a_gradient(name):
    function, *arguments = calls(DEVICE)[name]
    floats = [x.requires_grad_() for x in arguments if isinstance(x, torch.Tensor) and x.is_floating_point()]
    results = outcome(function(*arguments), [])
    for result, expected in zip(results, expected_outcome(name), strict=False):
        assert torch.equal(result, expected)
    sum(result.sum() for result in results).backward()
    assert all(x.grad is not None and x.grad.any() for x in floats)
