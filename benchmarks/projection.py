"""From the hidden states to rotated q and k, and v: one launch against PyTorch's matmuls and the rotation kernel.

    python benchmarks/projection.py --json FILE [--as-sm-80]

The weights alternate, so they do not stay in L2. As in a model, a small kernel makes the hidden states before each
call; its own time is taken off. The limit is the best of three kernels that only read the weights. With --as-sm-80,
`fuse_projection` is what it is on other cards: one matmul on joined weights, and then Ampere's rotation kernel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import harness
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from harness import GPU, Row
from workloads import EPS, Job, Workload, formula

from ropekit.call.description import Call, Options
from ropekit.cli.timing import Clock, graph_clock, medians
from ropekit.cli.workload import COLD_BYTES, Shape
from ropekit.torch_ops import joining, projection
from ropekit.torch_ops.router import run

TOKENS = (1, 4, 16, 32, 64, 128, 256, 512, 2048)


class Model(NamedTuple):
    hidden: int
    q_heads: int
    k_heads: int
    head_dim: int
    norm: bool = False
    bias: bool = False
    rotary_dim: int | None = None


TUNED = {
    "Llama-8B": Model(4096, 32, 8, 128),
    "Qwen3-8B": Model(4096, 32, 8, 128, norm=True),
    "Qwen3-0.6B": Model(1024, 16, 8, 128, norm=True),
    "Llama-3.2-1B": Model(2048, 32, 8, 64),
    "Llama-70B": Model(8192, 64, 8, 128),
}
MODELS = TUNED | {
    "Qwen2.5-7B": Model(3584, 28, 4, 128, bias=True),
    "Gemma-3-4B": Model(2560, 8, 4, 256, norm=True),
    "GLM-4.5": Model(5120, 96, 8, 128, norm=True, bias=True, rotary_dim=64),
}
READ_WORDS = (2048, 4096, 8192)


def describe(normed: bool, q: Any, k: Any, cos: Any, sin: Any, q_weight: Any = None, k_weight: Any = None) -> Call:
    """As `patch` describes a transformers model's rotation."""
    options = Options(rotary_dim=cos.shape[-1], eps=EPS if normed else None, stepwise=not normed)
    return Call(options, q, k, cos, sin, q_weight=q_weight, k_weight=k_weight)


class Problem:
    def __init__(self, model: Model, tokens: int, sets: int | None = None) -> None:
        shape = Shape(model.q_heads, model.k_heads, model.head_dim, model.rotary_dim or model.head_dim)
        job = Job(shape, norm=() if model.norm else None)
        self.x = x = Workload(job, tokens, GPU, sets=1)
        self.model, self.sizes = (
            model,
            [heads * model.head_dim for heads in (model.q_heads, model.k_heads, model.k_heads)],
        )
        self.bytes = 2 * sum(self.sizes) * model.hidden
        self.sets = sets or max(math.ceil(COLD_BYTES / 2 / self.bytes), 2)
        self.weights = [x.random(sum(self.sizes), model.hidden) / model.hidden**0.5 for _ in range(self.sets)]
        self.bias = x.random(sum(self.sizes)) if model.bias else None
        self.layers, self.biases = [self.joined(each) for each in self.weights], self.joined(self.bias)
        self.hidden, self.rotation = x.random(tokens, model.hidden), (*x.per_value(x.dtype), *x.weights)

    def joined(self, whole: torch.Tensor | None) -> list[Any]:
        """The three layers' parts. On a card without the kernel, they lie as `patch` would leave them."""
        if whole is None or not projection.is_for_joining(whole):
            return [None] * 3 if whole is None else [*whole.split(self.sizes)]
        parts = [torch.nn.Parameter(each.clone(), requires_grad=False) for each in whole.split(self.sizes)]
        joining.join(parts)
        return parts

    def packed(self, i: int) -> Any:
        q, k, v = (t.unflatten(1, (-1, self.model.head_dim)) for t in self.matmul(i).split(self.sizes, 1))
        return *run(describe, (self.model.norm,), (q, k, *self.rotation)), v

    def matmul(self, i: int) -> torch.Tensor:
        return F.linear(self.hidden, self.weights[i], self.bias)

    def project(self, i: int, most_tokens: float | None = None) -> Any:
        weights, biases, head_dim, settings = self.layers[i], self.biases, self.model.head_dim, (self.model.norm,)
        is_joined = projection.is_for_joining(weights[0])
        if most_tokens is None and is_joined:
            most_tokens = projection.joined_token_limit(self.hidden.dtype, weights, biases)
        elif most_tokens is None:
            most_tokens = projection.token_limit(self.hidden.dtype, weights, biases, head_dim, packed=False)
        if self.x.tokens > most_tokens:
            q, k, v = (
                F.linear(self.hidden, *each).unflatten(1, (-1, head_dim)) for each in zip(weights, biases, strict=True)
            )
            return *run(describe, settings, (q, k, *self.rotation)), v
        firsts = [sum(self.sizes[:place]) * is_joined for place in range(3)]
        cuts = tuple(
            projection.Cut(len(w) // head_dim, head_dim, n, head_dim) for w, n in zip(weights, firsts, strict=True)
        )
        return projection.project(self.hidden, weights, biases, cuts, describe, settings, self.rotation, is_joined)

    def check(self, call: Callable[[int], Any]) -> None:
        exact = F.linear(self.hidden.float(), self.weights[0].float(), None if self.bias is None else self.bias.float())
        q, k, v = (t.unflatten(1, (-1, self.model.head_dim)) for t in exact.split(self.sizes, 1))
        for result, right in zip(call(0), (*formula(self.x.job, q, k, *self.rotation), v), strict=True):
            assert (result - right).abs().max() < 0.02 * right.abs().max(), "wrong result"

    def clock(self, call: Callable[[int], Any]) -> Clock:
        def layer(i: int) -> Any:
            self.hidden.neg_()
            return call(i)

        return graph_clock(layer, self.sets, 24 if self.x.tokens <= 256 else 1)

    def times(self, clocks: dict[str, Clock], rounds: int = 7) -> dict[str, float]:
        found = medians({"": self.clock(int), **clocks}, rounds)
        return {name: round(us - found[""], 2) for name, us in found.items() if name}

    def contenders(self) -> dict[str, Callable[[int], Any]]:
        return {
            "fuse_projection": self.project,
            "at every size": functools.partial(self.project, most_tokens=math.inf),
            "three matmuls + rotation": functools.partial(self.project, most_tokens=0),
            "packed matmul + rotation": self.packed,
        }


@triton.jit
def read_kernel(words, WORDS: tl.constexpr):
    total = tl.sum(tl.load(words + tl.program_id(0) * WORDS + tl.arange(0, WORDS)))
    tl.store(words, total, total == 123_456_789)  # All but never, and yet the loads must stay.


def read(weights: torch.Tensor, words: int) -> None:
    read_kernel[(weights.nbytes // 4 // words,)](weights.view(torch.int32), words, num_warps=8)


def limit(problem: Problem) -> float:
    clocks = {str(n): problem.clock(lambda i, n=n: read(problem.weights[i], n)) for n in READ_WORDS}
    return min(problem.times(clocks).values())


def prepare(name: str) -> Callable[[], list[Row]]:
    for tokens in TOKENS[:2]:
        for call in Problem(MODELS[name], tokens, 1).contenders().values():
            call(0)
    for words in READ_WORDS:
        read(torch.zeros(2**14, device=GPU), words)

    def measure(tokens: int, read_us: float) -> Row:
        problem = Problem(MODELS[name], tokens)
        calls = problem.contenders()
        for call in calls.values():
            problem.check(call)
        times = problem.times(
            {who: problem.clock(call) for who, call in {**calls, "packed matmul": problem.matmul}.items()}
        )
        return {
            "model": name,
            "tuned": name in TUNED,
            "tokens": tokens,
            "limit": read_us,
            "us": times,
        }

    return lambda: [measure(tokens, read_us) for read_us in [limit(Problem(MODELS[name], 1))] for tokens in TOKENS]


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--as-sm-80", action="store_true", help="run as on a card without the projection kernel")
    arguments = parser.parse_args()
    if arguments.as_sm_80:
        harness.act_as_sm_80()
    harness.measure(prepare, list(MODELS), arguments.json, arguments.workers)
