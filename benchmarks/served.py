"""One vLLM engine with random weights, and the readings that vllm_engine.py takes from it."""

from __future__ import annotations

import functools
import itertools
import json
import os
import re
import statistics
import time
from pathlib import Path
from typing import Any

import torch

PROMPT, STEPS, REPLAYS = 128, 32, 20
ALONE, CHECKED_STEPS = 8, 6  # how many prompts also run one at a time, and for how long
HOLD_CYCLES = 200_000_000  # longer than the host takes to queue a whole prefill
ATTENTION = re.compile(r"FlashAttnFwd(?!Combine)|flash_fwd(?!.*combine)|^kernel_(unified_attention|mha)|fmha")
MATMUL = re.compile(r"nvjet|gemm|gemv|splitK|^project", re.IGNORECASE)


class Served:
    """An engine that is apart or eager gives wall times alone, and None for its other readings."""

    def __init__(self, folder: Path, config: dict[str, Any], arguments: dict[str, Any], batches: list[int]) -> None:
        arguments = engine_arguments(folder, config, batches) | arguments
        is_apart = arguments.pop("apart", False)
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = str(int(is_apart))
        import vllm

        (folder / "config.json").write_text(json.dumps(config))
        self.batches, self.sampling = batches, vllm.SamplingParams
        self.new_lengths = itertools.count(PROMPT + 3, 7)
        self.llm = vllm.LLM(**arguments)
        (self.model,) = [torch.nn.Module()] if is_apart else self.llm.apply_model(lambda model: model)
        # Dummy weights are so small that the output would not depend on the rotation.
        torch.manual_seed(0)
        for name, parameter in sorted(self.model.named_parameters()):
            if parameter.element_size() == 1:
                parameter.data.copy_(64 * torch.randn_like(parameter, dtype=torch.bfloat16))
            elif "weight_scale" in name:
                parameter.data.normal_(1, 0.1).mul_(0.02 / 64)
            else:
                parameter.data.normal_(*((1, 0.1) if parameter.dim() == 1 else (0, 0.02)))
        for module in self.model.modules():
            if getattr(module, "scaling", None) == 1:  # q's norm must scale, or rounding decides what is attended to.
                module.q_norm.weight.data.mul_(module.head_dim**-0.5)

        self.graph: Any = None  # the last that the engine replayed
        replay = torch.cuda.CUDAGraph.replay

        def noted(graph: Any) -> None:
            self.graph = graph
            replay(graph)

        torch.cuda.CUDAGraph.replay = noted
        for batch in batches:
            self._generate(range(batch), 3)

    def _generate(self, prompts: Any, steps: int, length: int | None = PROMPT, **options: Any) -> list[Any]:
        lengths = {i: length or PROMPT - 29 * i % PROMPT for i in prompts}
        ids = [{"prompt_token_ids": [(7 * i + 13 * j) % 1000 for j in range(n)]} for i, n in lengths.items()]
        sampling = self.sampling(temperature=0, max_tokens=steps, ignore_eos=True, detokenize=False, **options)
        return [result.outputs[0] for result in self.llm.generate(ids, sampling, use_tqdm=False)]

    def _seconds(self, batch: int, steps: int, length: int = PROMPT) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        self._generate(range(batch), steps, length)
        return time.perf_counter() - start

    def fused(self) -> dict[str, int]:
        if not [*self.model.children()]:  # It is apart, and only its log tells.
            return {}
        fusions = [module.ropekit_fusion for module in self.model.modules() if "ropekit_fusion" in vars(module)]
        return {"fused": len(fusions), "projected": sum(fusion.projects for fusion in fusions)}

    def logprobs(self) -> dict[str, list[Any]]:
        """For each prompt, of uneven lengths, and step: the token and the likeliest tokens' log-probabilities."""
        generate = functools.partial(self._generate, steps=CHECKED_STEPS, length=None, logprobs=20)
        together = generate(range(max(self.batches)))
        alone = [generate([i])[0] for i in range(min(ALONE, len(together)))]

        def steps(output: Any) -> list[Any]:
            likeliest = [{token: each.logprob for token, each in step.items()} for step in output.logprobs]
            return list(zip(output.token_ids, likeliest, strict=True))

        return {"together": [*map(steps, together)], "alone": [*map(steps, alone)]}

    def tokens_per_s(self, batch: int) -> float:
        """Of new tokens, from the request to the last of them."""
        return batch * STEPS / self._seconds(batch, STEPS)

    def decode_us(self, batch: int) -> float | None:
        """Replays the last step of `tokens_per_s(batch)`, whose inputs are still in the graph's buffers."""
        if self.graph is None:
            return None
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for _ in range(3):  # The GPU has been serving another process.
            self.graph.replay()
        start.record()
        for _ in range(REPLAYS):
            self.graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / REPLAYS

    def first_token_us(self, batch: int) -> float:
        return self._seconds(batch, 1) * 1e6

    def uncaptured_us(self, batch: int) -> float | None:
        """The first token of one prompt whose length is new, and too long for any CUDA graph."""
        return self._seconds(1, 1, next(self.new_lengths)) * 1e6 if batch == 1 else None

    def prefill_us(self, batch: int) -> float | None:
        """The GPU's time for the model's forward. It is held back until all is queued, so the host's pace drops out."""
        if self.graph is None:
            return None
        forward, spans = self.model.forward, []

        def held_back(*args: Any, **kwargs: Any) -> Any:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(HOLD_CYCLES)
            start.record()
            result = forward(*args, **kwargs)
            end.record()
            spans.append((start, end))
            return result

        self.model.forward = held_back
        try:
            self._generate(range(batch), 1)
        finally:
            del self.model.forward
        torch.cuda.synchronize()
        return sum(start.elapsed_time(end) for start, end in spans) * 1e3

    def kernels(self, batch: int) -> dict[str, Any] | None:
        """Call it last, since the profiler slows later launches."""
        if self.graph is None:
            return None
        self._generate(range(batch), STEPS)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.graph.replay()
            torch.cuda.synchronize()
        events = sorted([e for e in profile.events() if e.device_type.name == "CUDA"], key=lambda e: e.time_range.start)
        return one_layer([(event.name, event.device_time) for event in events])


def one_layer(kernels: list[tuple[str, float]]) -> dict[str, Any]:
    """A step's kernels from one attention to the next, with their median µs; and those after the qkv matmul."""
    ends = [index + 1 for index, (name, _) in enumerate(kernels) if ATTENTION.search(name)]
    layers = [kernels[start:end] for start, end in itertools.pairwise(ends)] or [kernels[:40]]
    alike = [layer for layer in layers if len(layer) == len(layers[len(layers) // 2])]
    layer = [[each[0][0][:80], round(statistics.median(us for _, us in each), 2)] for each in zip(*alike, strict=True)]
    after = max([index + 1 for index, (name, _) in enumerate(alike[0][:-1]) if MATMUL.search(name)], default=0)
    return {"count": len(kernels), "layer": layer, "between": [name for name, _ in layer[after:-1]]}


def cache_bytes(config: dict[str, Any], batches: list[int]) -> int:
    """Room for the largest batch in pages of any size, at two bytes a value."""
    widest = config.get("global_head_dim", config["head_dim"])
    a_token = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * widest
    return a_token * max(max(batches) + 1, 4) * 2 * PROMPT


def engine_arguments(folder: Path, config: dict[str, Any], batches: list[int]) -> dict[str, Any]:
    """vLLM's defaults, but for sizes that let many engines share a GPU and start soon."""
    return {
        "model": str(folder),
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "dtype": "bfloat16",
        "kv_cache_memory_bytes": cache_bytes(config, batches),
        "gpu_memory_utilization": 0.05,
        "max_model_len": 4 * PROMPT,
        "max_num_seqs": max(batches),
        "max_num_batched_tokens": max(*batches, 4) * PROMPT,
        "enable_prefix_caching": False,
        "compilation_config": {"cudagraph_capture_sizes": sorted({*batches, PROMPT})},
        "kernel_config": {"enable_jit_warmup": False, "enable_flashinfer_autotune": False},
    }
