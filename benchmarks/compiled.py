"""Compiled models, stock and patched: python benchmarks/compiled.py --json FILE

    train   wall time of forward and backward on 1 x 1024 tokens, through eight layers that are each compiled. `busy_us`
            is the time for which the GPU works, in that step and in one on 4 x 4096 tokens.
    package wall time of two layers as an AOTInductor package, on 1 x 1024 tokens
    cpu     processor time of a compiled decode step with a static cache, in float32 on one CPU thread

Weights are random. Each variant is first compared with the eager stock model.
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from typing import Any

import whole_models  # first, since it sets the environment
from whole_models import Case, Settings, checked, random_model

# isort: split
import torch
import transformers
from harness import Row
from torch import Tensor
from transformers import LlamaModel, Qwen3Model

import ropekit
from ropekit.cli.timing import Clock, host_clock

Prepared = Iterator[tuple[Clock | None, Row]]
SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
MODELS = {
    "Qwen3-0.6B": (Qwen3Model, (1024, 3072, 16, 8, 128)),
    "Qwen3-8B": (Qwen3Model, (4096, 12288, 32, 8, 128)),
    "Llama-1B": (LlamaModel, (2048, 8192, 16, 8, 128)),
    "SmolLM2-135M": (transformers.LlamaForCausalLM, (576, 1536, 9, 3, 64)),
}
PARTS = [*[("train", name) for name in list(MODELS)[:3]], ("package", "Qwen3-0.6B"), ("cpu", "SmolLM2-135M")]
CASES = [Case(*part, (variant,), is_slow=part[0] != "train") for part in PARTS for variant in ("stock", "patch")]


def built(case: Case, settings: Settings, layers: int, vocabulary: int = 1024) -> Any:
    cls, sizes = MODELS[case.model]
    if settings.tiny:
        sizes, layers = (64, 96, 4, 2, 16), 1
    config = cls.config_class(**dict(zip(SIZES, sizes, strict=True)), num_hidden_layers=layers, vocab_size=vocabulary)
    return random_model(lambda: cls(config), settings.device)


def vary(model: Any, case: Case) -> None:
    if case.variants == ("patch",):
        assert len(ropekit.patch(model).patched) == model.config.num_hidden_layers


def train(case: Case, settings: Settings) -> Prepared:
    model, sizes = built(case, settings, 8).train(), [(1, 16)] if settings.tiny else [(1, 1024), (4, 4096)]
    batches = [torch.randint(1000, size, device=settings.device) for size in sizes]

    def step(ids: Tensor) -> Tensor:
        model(ids, use_cache=False).last_hidden_state.float().square().mean().backward()
        gradient = model.layers[0].self_attn.q_proj.weight.grad
        model.zero_grad()
        return gradient

    def busy(ids: Tensor) -> float:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            step(ids), step(ids), step(ids), torch.cuda.synchronize()
        return sum(event.device_time_total for event in profile.key_averages()) / 3

    expected = step(batches[0])
    vary(model, case)
    for layer in model.layers:
        layer.compile(dynamic=False, backend=settings.backend)
    row, clock = checked(step(batches[0]), expected), host_clock(lambda _: step(batches[0]), 3)
    if not settings.tiny:
        step(batches[1])
        torch.cuda.empty_cache()

    def readings() -> Iterator[float]:
        yield clock()  # From the first one's length comes the number of rounds.
        if not settings.tiny:  # Only now has this process the card to itself.
            row["busy_us"] = [busy(ids) for ids in batches]
            torch.cuda.empty_cache()
        while True:
            step(batches[0])
            yield clock()

    yield readings().__next__, row


def package(case: Case, settings: Settings) -> Prepared:
    torch.set_grad_enabled(False)
    model, ids = built(case, settings, 2), torch.randint(1000, (1, 1024), device=settings.device)
    options = {"use_cache": False, "return_dict": False}
    expected = model(ids, **options)[0]
    vary(model, case)
    with tempfile.TemporaryDirectory() as folder:
        program = torch.export.export(model, (ids,), options)
        path = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/model.pt2")
        loaded = torch._inductor.aoti_load_package(path)
    yield host_clock(lambda _: loaded(ids, **options), 10), checked(loaded(ids, **options)[0], expected)


def cpu(case: Case, settings: Settings) -> Prepared:
    torch.set_grad_enabled(False)
    model, ids = built(case, settings._replace(device="cpu"), 30, 49_152).float(), torch.randint(1000, (1, 33))
    cache = transformers.StaticCache(model.config, max_cache_len=256)

    def after_prompt(forward: Any) -> Tensor:
        cache.reset()
        model(ids[:, :32], past_key_values=cache)
        return forward(ids[:, 32:], past_key_values=cache).logits

    expected = after_prompt(model)
    vary(model, case)
    forward = torch.compile(model.forward, fullgraph=True, backend=settings.backend)
    row = checked(after_prompt(forward), expected)

    def read() -> float:
        start = time.process_time()
        for _ in range(4):
            forward(ids[:, 32:], past_key_values=cache)
        return (time.process_time() - start) * 1e6 / 4

    yield read, row


def prepare(case: Case, settings: Settings) -> Prepared:
    transformers.logging.set_verbosity_error()
    return {"train": train, "package": package, "cpu": cpu}[case.part](case, settings)


if __name__ == "__main__":
    whole_models.run(prepare, CASES, whole_models.parser(__doc__).parse_args(), timing_share=0.35)
