"""Language models, stock and patched: python benchmarks/model.py --json FILE

    decode          GPU time of a compiled step with a static cache, on six layers and a small vocabulary
    whole           the same for all of a model
    generate        wall time of eager `generate`, for 16 tokens after 32
    train           wall time of an eager forward and backward pass on 2 x 2048 tokens
    train-compiled  the same with each layer compiled; also on six layers of Qwen3-8B, where the host has time to spare
    logits          published weights: each variant's error against float32, on a prompt and on single tokens

The variants are stock, `patch`, `fuse_projection`, the same as on an sm_80 card, one packed PyTorch matmul for q, k and
v without ropekit, and Liger's RoPE and RMSNorm kernels. Weights are random and bfloat16. So that all cases fit on one
card, the layers take turns at the same 200 MB or more, which no L2 holds. `peak_mib` is what a step allocates at most,
and `error` the distance of its logits or gradients from the eager stock model's.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from typing import Any

import whole_models  # first, since it sets the environment
from whole_models import Case, Settings, checked, distance, random_model, twin

# isort: split
import torch
import transformers
from harness import Row, act_as_sm_80
from torch import Tensor, nn
from transformers import Gemma3ForCausalLM, LlamaForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM

import ropekit
from ropekit.cli.timing import Clock, graph_clock, host_clock

Prepared = Iterator[tuple[Clock | None, Row]]
SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
MODELS = {  # The class, the sizes, the layers and the vocabulary. The kernel was not tuned on the last two.
    "Qwen3-0.6B": (Qwen3ForCausalLM, (1024, 3072, 16, 8, 128), 28, 151_936),
    "Llama-8B": (LlamaForCausalLM, (4096, 14336, 32, 8, 128), 32, 128_256),
    "Qwen3-8B": (Qwen3ForCausalLM, (4096, 12288, 32, 8, 128), 36, 151_936),
    "Qwen2.5-7B": (Qwen2ForCausalLM, (3584, 18944, 28, 4, 128), 28, 152_064),
    "Gemma-3-4B": (Gemma3ForCausalLM, (2560, 10240, 8, 4, 256), 34, 262_208),
}
PUBLISHED = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAIN, PATCHES = ("Qwen3-0.6B", "Llama-8B"), ("stock", "patch", "fuse_projection")
TRAINERS = ("stock", "patch", *["Liger"] * bool(importlib.util.find_spec("liger_kernel")))

CASES = [Case("decode", name, (each,)) for name in MODELS for each in PATCHES]
CASES += [Case("decode", name, (each,)) for name in MAIN for each in ("as sm_80", "packed")]
CASES += [Case("whole", name, (each,), is_slow=True) for name in MAIN for each in PATCHES[::2]]
CASES += [Case("logits", "SmolLM2-135M", PATCHES), Case("generate", MAIN[0], PATCHES)]
CASES += [Case(part, MAIN[0], (each,)) for part in ("train", "train-compiled") for each in TRAINERS]
CASES += [Case("train-compiled", "Qwen3-8B", (each,)) for each in TRAINERS]


def built(case: Case, settings: Settings) -> Any:
    cls, sizes, layers, vocabulary = MODELS[case.model]
    if case.part == "decode" or case[:2] == ("train-compiled", "Qwen3-8B"):
        layers, vocabulary = 6, 1024
    if settings.tiny:
        sizes, layers, vocabulary = (64, 96, 4, 2, 32), 1 if case.part == "decode" else 3, 1024
    options = dict(zip(SIZES, sizes, strict=True), num_hidden_layers=layers, vocab_size=vocabulary)
    options |= {"layer_types": ["full_attention"] * layers} if cls is Gemma3ForCausalLM else {}
    config = cls.config_class(**options, tie_word_embeddings=False)
    return random_model(lambda: cls(config), settings.device, 1e5 if settings.tiny else 200e6)


class Packed(nn.Module):
    """In q_proj's place. It leaves k and v for the two `Piece`s that are called after it."""

    def __init__(self, linears: list[nn.Linear], pieces: list[Tensor]) -> None:
        super().__init__()
        self.widths, self.pieces = [each.out_features for each in linears], pieces
        self.weight = nn.Parameter(torch.cat([each.weight for each in linears]))

    def forward(self, x: Tensor) -> Tensor:
        self.pieces.extend(nn.functional.linear(x, self.weight).split(self.widths, -1))
        return self.pieces.pop(0)


class Piece(nn.Module):
    def __init__(self, pieces: list[Tensor]) -> None:
        super().__init__()
        self.pieces = pieces

    def forward(self, x: Tensor) -> Tensor:
        return self.pieces.pop(0)


def make_variant(model: Any, variant: str) -> Any:
    layers = model.model.layers
    if variant == "as sm_80":
        act_as_sm_80()
        for parameter in [each for layer in layers for each in layer.self_attn.parameters()]:
            parameter.data = parameter.data.clone()  # Weights that layers share are not joined.
    if variant in ("patch", "fuse_projection", "as sm_80"):
        report = ropekit.patch(model, fuse_projection=variant != "patch")
        assert len(report.patched) == len(layers) and not report.unfused, report
    elif variant == "packed":
        for attention in [layer.self_attn for layer in layers]:
            attention.q_proj = Packed([attention.q_proj, attention.k_proj, attention.v_proj], pieces := [])
            attention.k_proj = attention.v_proj = Piece(pieces)
    elif variant == "Liger":
        from liger_kernel.transformers import apply_liger_kernel_to_qwen3

        apply_liger_kernel_to_qwen3(
            rope=True, rms_norm=True, swiglu=False, fused_linear_cross_entropy=False, model=model
        )
    return model


def decode(case: Case, settings: Settings) -> Prepared:
    torch.set_grad_enabled(False)
    model, ids = built(case, settings), torch.randint(1000, (1, 33), device=settings.device)
    cache, token = transformers.StaticCache(model.config, max_cache_len=1024), ids[:, 32:].clone()

    def after_prompt(forward: Any) -> Tensor:
        model(ids[:, :32], past_key_values=cache)
        logits = forward(token, past_key_values=cache).logits
        cache.reset()
        return logits

    expected = after_prompt(model)
    forward = torch.compile(make_variant(model, *case.variants).forward, fullgraph=True, backend=settings.backend)
    row = checked(after_prompt(forward), expected)

    def step(_: int) -> Tensor:
        return forward(token, past_key_values=cache).logits

    clock = host_clock(step, 2) if settings.tiny else graph_clock(step, launches=4)
    yield lambda: (cache.reset(), clock())[1], row  # Each step fills a slot.


def generate(case: Case, settings: Settings) -> Prepared:
    torch.set_grad_enabled(False)
    stock, ids = built(case, settings), torch.randint(1000, (1, 32), device=settings.device)
    options = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
    for variant in case.variants:
        model = make_variant(twin(stock), variant)
        model.generate(ids, **options)
        row = checked(model(ids[:, :8]).logits, stock(ids[:, :8]).logits)
        yield host_clock(lambda _, model=model: model.generate(ids, **options), 1), row


def train(case: Case, settings: Settings) -> Prepared:
    model = built(case, settings).train()
    ids, layers = torch.randint(1000, (2, 16 if settings.tiny else 2048), device=settings.device), model.model.layers
    weights = torch.randn(*ids.shape, model.config.hidden_size, dtype=torch.bfloat16, device=settings.device)

    def gradients_of_two_layers() -> Tensor:
        """They compile what all layers run, and leave the memory to the other processes."""
        model.model.layers = layers[:2]
        model.model(ids, use_cache=False).last_hidden_state.backward(weights)
        model.model.layers = layers
        found = torch.cat([parameter.grad.flatten() for parameter in layers[0].self_attn.parameters()])
        model.zero_grad()
        return found

    def step(_: int) -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    def read() -> float:
        step(0)  # It fills the allocator again.
        us = host_clock(step, 1)()
        torch.cuda.empty_cache()
        return us

    expected = gradients_of_two_layers()
    make_variant(model, *case.variants)
    for layer in layers if case.part == "train-compiled" else ():
        layer.compile(backend=settings.backend)
    yield read, checked(gradients_of_two_layers(), expected)


def logits(case: Case, settings: Settings) -> Prepared:
    torch.set_grad_enabled(False)
    source = {"pretrained_model_name_or_path": settings.weights, "local_files_only": True}
    try:
        stock = LlamaForCausalLM.from_pretrained(**source, dtype=torch.float32).to(settings.device)
        tokenizer = transformers.AutoTokenizer.from_pretrained(**source)
    except OSError:
        yield from [(None, {"skipped": f"{settings.weights} is not on this machine"})] * len(case.variants)
        return
    text = "Rivers carry sediment from the mountains to the sea, where it settles and slowly turns to stone."
    ids = tokenizer(text, return_tensors="pt").input_ids[:, :20].to(settings.device)

    def all_logits(model: Any) -> Tensor:
        cache = transformers.DynamicCache()
        pieces = ids[:, :12], *ids[:, 12:].split(1, 1)
        return torch.cat([model(piece, past_key_values=cache).logits for piece in pieces], 1)

    exact = all_logits(stock)
    for parameter in stock.parameters():  # The rotation's frequencies stay in float32.
        parameter.data = parameter.data.bfloat16()
    expected = all_logits(stock)
    for variant in case.variants:
        result = all_logits(make_variant(twin(stock), variant))
        same = float((result.argmax(-1) == expected.argmax(-1)).float().mean())
        yield None, checked(result, expected) | {"error_against_float32": distance(result, exact), "same_argmax": same}


def prepare(case: Case, settings: Settings) -> Prepared:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    parts = {"decode": decode, "whole": decode, "generate": generate, "logits": logits}
    return parts.get(case.part, train)(case, settings)


if __name__ == "__main__":
    parser = whole_models.parser(__doc__)
    parser.add_argument("--weights", default=PUBLISHED, help="a folder, or a name in the Hugging Face cache")
    whole_models.run(prepare, CASES, parser.parse_args(), timing_share=0.2)
