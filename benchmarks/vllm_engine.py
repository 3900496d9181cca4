"""Live vLLM engines with and without the plugin: decode, prefill, tokens a second, and log-probabilities.

    python benchmarks/vllm_engine.py --json FILE

It needs vLLM and an installed ropekit, and downloads nothing. As many engines as fit on the GPU start together, each
in a process of its own. They are then read in rounds, one at a time.

A variant is stock, launch (norm, rotation and cache write in one) or projection (that, in the qkv matmul). It may go on
with environment variables, as in launch,ROPEKIT_PDL=0. A second stock, such as stock,AGAIN=1, shows the noise.
With FP8 weights, stock,VLLM_DISABLED_KERNELS=CutlassFp8LinearKernel shows how far vLLM's own kernels are apart.

Inductor tunes its kernels by timing them, which engines that start together disturb. Gemma's step is the most
sensitive, with or without the plugin. Compare the `kernels` in the result, or set TORCHINDUCTOR_DETERMINISTIC=1.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

import harness
import served
import torch

from ropekit.cli.timing import read_in_rounds


def _config(model_type: str, layers: int, hidden: int, mlp: int, heads: int, head_dim: int, vocab: int) -> Any:
    return {
        "model_type": model_type,
        "architectures": [f"{model_type.capitalize()}ForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": head_dim,
        "vocab_size": vocab,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,  # It saves memory, and a step reads as much.
    }


_SMALL = _config("qwen3", 28, 1024, 3072, 16, 128, 151936)
_LARGE = _config("qwen3", 36, 4096, 12288, 32, 128, 151936)
# Gemma 4 E4B's attention, without its per-layer embeddings.
_GEMMA = _config("gemma4", 24, 2560, 10240, 8, 256, 32768) | {"model_type": "gemma4_text", "num_key_value_heads": 2}
_GEMMA |= {"global_head_dim": 512, "hidden_size_per_layer_input": 0}
# What one of eight ranks holds of DeepSeek V3, with a dense MLP as large as its active experts.
_MLA = _config("deepseek_v3", 24, 7168, 2304, 16, 64, 16160) | {"architectures": ["DeepseekV3ForCausalLM"]}
_MLA |= {"num_key_value_heads": 16, "first_k_dense_replace": 24, "q_lora_rank": 1536, "kv_lora_rank": 512}
_MLA |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "tie_word_embeddings": False}
_FLASHINFER = {"attention_config": {"backend": "FLASHINFER"}}
# A config, and arguments of the engine.
MODELS = {
    "Qwen3-0.6B": (_SMALL, {}),
    "Qwen3-0.6B-fp8": (_SMALL, {"kv_cache_dtype": "fp8"}),
    "Qwen3-0.6B-flashinfer": (_SMALL, _FLASHINFER),
    "Qwen3-0.6B-flashinfer-fp8": (_SMALL, _FLASHINFER | {"kv_cache_dtype": "fp8"}),
    "Llama-3.2-1B": (_config("llama", 16, 2048, 8192, 32, 64, 128256), {}),
    "Qwen3-8B": (_LARGE, {}),
    **{f"Qwen3-8B-fp8-{by}": (_LARGE, {"quantization": f"fp8_per_{by}"}) for by in ("channel", "block", "tensor")},
    "Gemma-4": (_GEMMA, {"attention_config": {"backend": "TRITON_ATTN"}}),
    "MLA": (_MLA, {}),
    "Qwen3-0.6B-apart": (_SMALL, {"apart": True}),  # The engine has a process of its own, as in a server.
    "Qwen3-0.6B-eager": (_SMALL, {"enforce_eager": True}),
}
VARIANTS = {
    "stock": {"ROPEKIT_VLLM": "0"},
    "launch": {"ROPEKIT_VLLM": "1", "ROPEKIT_VLLM_PROJECTION": "0"},
    "projection": {"ROPEKIT_VLLM": "1", "ROPEKIT_VLLM_PROJECTION": "1"},
}
OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
OVERHEAD_BYTES = 1.8e9  # of an engine: its CUDA context, activations and graphs
REPLY_LIMIT_S = 60
# In the order of taking, with their rounds. decode_us must follow tokens_per_s.
READINGS = {"tokens_per_s": 9, "decode_us": 7, "prefill_us": 3, "first_token_us": 41, "uncaptured_us": 41}


class Engine:
    """A `served.Served` in another process. What fails is noted in its row, and gives None."""

    def __init__(self, model: str, variant: str, batches: list[int], folder: Path) -> None:
        self.row: harness.Row = {"model": model, "variant": variant}
        self.logprobs: Any = None
        self.log = folder / "log.txt"
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, folder, model, variant, batches))
        self._process.start()
        theirs.close()

    def send(self, name: str, *args: Any) -> None:
        if not self._pipe.closed:
            try:
                self._pipe.send((name, args))
            except OSError:
                self._give_up("its process has ended")

    def receive(self, limit_s: float = REPLY_LIMIT_S) -> Any:
        if self._pipe.closed:
            return None
        try:
            if not self._pipe.poll(max(limit_s, 0)):
                return self._give_up("it did not answer in time")
            result, error = self._pipe.recv()
        except (EOFError, OSError):
            return self._give_up("its process has ended")
        if error is not None:
            self._note(error)
        return result

    def ask(self, name: str, *args: Any) -> Any:
        self.send(name, *args)
        return self.receive()

    def stop(self) -> None:
        self._pipe.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with any engine process of its own
        self._process.kill()
        self._process.join()

    def _give_up(self, why: str) -> None:
        self.stop()
        self._note(f"{why}; its log ends:\n{self.log.read_text()[-3000:] if self.log.exists() else ''}")

    def _note(self, error: str) -> None:
        if error not in self.row.setdefault("errors", []):
            self.row["errors"].append(error)
            print(f"{self.row['model']} {self.row['variant']} failed: {error[-1500:]}", flush=True)


def _serve(pipe: Any, folder: Path, model: str, variant: str, batches: list[int]) -> None:
    os.setpgid(0, 0)
    log = os.open(folder / "log.txt", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(OFFLINE | _environment(variant), VLLM_CACHE_ROOT=str(folder / "cache"))
    start = time.perf_counter()
    try:
        engine = served.Served(folder, *MODELS[model], batches)
        pipe.send(((engine.fused() | {"start_s": round(time.perf_counter() - start)}, engine.logprobs()), None))
    except Exception:
        pipe.send((None, traceback.format_exc()))
        os._exit(1)
    while True:
        name, args = pipe.recv()
        try:
            pipe.send((getattr(engine, name)(*args), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))


def _environment(variant: str) -> dict[str, str]:
    name, *settings = variant.split(",")
    if name not in VARIANTS or not all("=" in setting for setting in settings):
        raise ValueError(f"variant is {variant!r}, expected one of {list(VARIANTS)} and then any ,NAME=VALUE")
    return VARIANTS[name] | dict(setting.split("=", 1) for setting in settings)


def waves(models: list[str], engines_each: int, batches: list[int], memory: float) -> list[list[str]]:
    """The models in groups whose engines fit on the GPU together."""

    def size(model: str) -> float:
        config = MODELS[model][0]
        attention = 2 * (config["num_attention_heads"] + config["num_key_value_heads"]) * config["head_dim"]
        rows = config["vocab_size"] + config["num_hidden_layers"] * (attention + 3 * config["intermediate_size"])
        weights = (1.2 if "quantization" in MODELS[model][1] else 2) * rows * config["hidden_size"]
        return engines_each * (weights + served.cache_bytes(config, batches) + OVERHEAD_BYTES)

    groups: list[list[str]] = []
    for model in models:
        if not groups or sum(map(size, [*groups[-1], model])) > memory:
            groups.append([])
        groups[-1].append(model)
    return groups


def distance(ours: list[Any], theirs: list[Any]) -> dict[str, float]:
    """Between log-probabilities, for as long as both have generated the same tokens."""
    gaps, same = [], 0
    for our_steps, their_steps in zip(ours, theirs, strict=False):
        for (token, likeliest), (their_token, their_likeliest) in zip(our_steps, their_steps, strict=True):
            shared = likeliest.keys() & their_likeliest.keys()
            gaps += [abs(likeliest[each] - their_likeliest[each]) for each in shared] or [float("inf")]
            if token != their_token:
                break
        else:
            same += 1
    prompts = min(len(ours), len(theirs))
    return {"mean": round(statistics.mean(gaps), 5), "max": round(max(gaps), 5), "same": same, "prompts": prompts}


def compare_logprobs(engines: list[Engine]) -> None:
    """The yardstick is what rounding alone does: stock's prompts one at a time, against the same in a batch."""
    stocks = {e.row["model"]: e.logprobs for e in engines if e.row["variant"] == "stock" and e.logprobs}
    for engine in engines:
        if engine.logprobs and (stock := stocks.get(engine.row["model"])):
            engine.row["logprobs"] = {way: distance(engine.logprobs[way], stock[way]) for way in stock}
            engine.row["logprobs"]["yardstick"] = distance(stock["alone"], stock["together"])


def measure(engines: list[Engine], batches: list[int], start_limit_s: float, save: Any) -> None:
    deadline = time.monotonic() + start_limit_s
    for engine in engines:
        facts, engine.logprobs = engine.receive(deadline - time.monotonic()) or ({}, None)
        engine.row |= facts
    compare_logprobs(engines)
    save()
    engines = [engine for engine in engines if engine.logprobs]
    with harness.exclusive():
        for batch in batches:
            for name, rounds in READINGS.items():
                clocks: Any = {engine: functools.partial(engine.ask, name, batch) for engine in engines}
                for engine, readings in read_in_rounds(clocks, rounds).items():
                    if None not in readings:
                        engine.row.setdefault(name, {})[batch] = [round(reading, 1) for reading in readings]
                save()
        for batch in batches:  # All at once, since a profiler takes seconds to start.
            for engine in engines:
                engine.send("kernels", batch)
            for engine in engines:
                engine.row.setdefault("kernels", {})[batch] = engine.receive()
            save()


def summary(row: harness.Row, stock: harness.Row) -> str:
    lines = [f"{row['model']} {row['variant']}: {row.get('fused')} fused, {row.get('projected')} with projection"]
    for name in READINGS:
        cells = []
        for batch, readings in row.get(name, {}).items():
            ours, theirs = (
                statistics.median(readings),
                statistics.median(stock.get(name, {}).get(batch, [float("nan")])),
            )
            speed = ours / theirs if name == "tokens_per_s" else theirs / ours
            cells.append(f"batch {batch}: {ours:.0f} ({speed:.3f}x)")
        lines += [f"  {name}  {'  '.join(cells)}"] * bool(cells)
    if "logprobs" in row:
        lines.append(
            "  logprobs, mean/max  " + "  ".join(f"{k} {v['mean']}/{v['max']}" for k, v in row["logprobs"].items())
        )
    between = {batch: [name[:28] for name in own["between"]] for batch, own in row.get("kernels", {}).items() if own}
    return "\n".join([*lines, f"  between  {between}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, required=True, metavar="FILE", help="where the results go")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), metavar="VARIANT")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--start-limit", type=float, default=600, metavar="SECONDS", help="for engines to start")
    parser.add_argument("--logs", type=Path, metavar="FILE", help="where the engines' logs go")
    args = parser.parse_args()
    for variant in args.variants:
        _environment(variant)
    memory = 0.95 * torch.cuda.get_device_properties(0).total_memory
    everyone: list[Engine] = []

    def save() -> None:
        harness.save(args.json, [engine.row for engine in everyone])
        if args.logs:
            logs = [f"== {e.row['model']} {e.row['variant']}\n{e.log.read_text()}" for e in everyone if e.log.exists()]
            args.logs.write_text("\n".join(logs))

    with tempfile.TemporaryDirectory() as folder:
        for models in waves(args.models, len(args.variants), args.batches, memory):
            engines = [
                Engine(m, v, args.batches, Path(tempfile.mkdtemp(dir=folder))) for m in models for v in args.variants
            ]
            everyone += engines
            try:
                measure(engines, args.batches, args.start_limit, save)
            finally:
                for engine in engines:
                    engine.stop()
                save()
            stocks = {e.row["model"]: e.row for e in engines if e.row["variant"] == "stock"}
            print("\n".join(summary(e.row, stocks.get(e.row["model"], {})) for e in engines), flush=True)


if __name__ == "__main__":
    main()
