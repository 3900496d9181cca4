"""From a layout and a tile to a kernel with its spec and arguments. Needs no GPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from ...core.call import unpack_frequencies
from ...core.layout import Layout, View
from . import kernels
from .spec import Angles, Heads, HeadsSpec, Operand, Spec, Tokens
from .tiles import Tile, moves_rest, widths_read

VECTOR_BYTES = 16
FP8_MANTISSAS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}
TYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "u8",
    torch.float8_e5m2: "u8",
}


class Parameter:
    """A 64-bit run-time argument: a number, or the name of an address or of "tokens"."""

    def __init__(self, value: int | str, type_name: str = "i64", divisibility: int = 1) -> None:
        self.value, self.type_name, self.divisibility = value, type_name, divisibility


class Program(NamedTuple):
    kernel: Any
    arguments: tuple[Any, ...]  # nested tuples of Parameters and compile-time values; the spec is the last
    warps: int
    chunks: int  # 0 if there is a group of blocks for each group of tokens

    @property
    def spec(self) -> Spec:
        return self.arguments[-1]

    def parameters(self) -> list[Parameter]:
        return [leaf for _, leaf in leaves(self.arguments) if isinstance(leaf, Parameter)]

    def filled(self, fill: Callable[[Parameter], Any]) -> tuple[Any, ...]:
        return map_leaves(lambda leaf: fill(leaf) if isinstance(leaf, Parameter) else leaf, self.arguments)


def leaves(tree: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    for index, branch in enumerate(tree):
        if isinstance(branch, tuple):
            yield from leaves(branch, (*path, index))
        else:
            yield (*path, index), branch


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    branches = [map_leaves(function, branch) if isinstance(branch, tuple) else function(branch) for branch in tree]
    return tree._make(branches) if hasattr(tree, "_make") else tuple(branches)


def host_constants(layout: Layout) -> dict[str, tuple[tuple[Any, ...], torch.dtype]]:
    """The values that the kernel needs uploaded, by the name of their address."""
    options = layout.options
    constants: dict[str, tuple[tuple[Any, ...], torch.dtype]] = {}
    if options.axes is not None:
        constants["axes"] = (options.axes, torch.int32)
    if options.frequencies is not None:
        if _is_double(layout) or layout.views["positions"].dtype.is_floating_point:
            constants["frequencies"] = (unpack_frequencies(options.frequencies)[0], torch.float64)
        else:
            constants["turns"] = (_turn_words(options.frequencies), torch.int32)
    return constants


@functools.lru_cache(maxsize=16)  # Every tile of every new shape asks for them.
def _turn_words(frequencies: str) -> tuple[int, ...]:
    turns = [round(math.fmod(value / math.tau, 1) * 2**64) for value in unpack_frequencies(frequencies)[0]]
    return tuple([((value >> shift) + 2**31) % 2**32 - 2**31 for shift in (0, 32) for value in turns])


def build(layout: Layout, misaligned: Mapping[str, int], tile: Tile, target: GPUTarget | None) -> Program:
    """`misaligned` holds each address modulo 16 where that is not 0. No target stands for the interpreter."""
    views, options = layout.views, layout.options
    constants = host_constants(layout)

    def operand(name: str) -> Operand | None:
        if name not in views or (options.inplace and name in ("q_out", "k_out")):
            return None
        return _operand(name, views[name], misaligned.get(name, 0))

    def address(name: str) -> Parameter | None:
        return Parameter(name, f"*{TYPE_NAMES[constants[name][1]]}", VECTOR_BYTES) if name in constants else None

    def heads(name: str) -> Heads | None:
        return (
            Heads(operand(name), *[operand(f"{name}_{part}") for part in Heads._fields[1:]]) if name in views else None
        )

    positions = operand("positions")
    if positions and layout.stacked_axes:
        positions = positions._replace(strides=(Parameter("tokens"),))
    angles = Angles(
        cos=operand("cos"),
        sin=operand("sin"),
        rows=Parameter(views["cos"].shape[0]) if "cos" in views and "positions" in views else None,
        positions=positions,
        offsets=operand("offsets"),
        inv_freq=Operand(address("frequencies"), (), (1,)) if "frequencies" in constants else operand("inv_freq"),
        turns=address("turns"),
        axes=address("axes"),
    )
    backward = "q_grad" in views
    sums = views.get("q_sums") or views.get("k_sums")
    chunks = sums.shape[0] if sums else 0
    page_size = max([views[name].shape[1] for name in ("k_cache", "v_cache") if _is_paged(views.get(name))], default=1)
    tokens = Tokens(
        total=Parameter("tokens"),
        inner_sizes=tuple([Parameter(size) for size in layout.token_shape[1:]]),
        slots=operand("slots"),
        capacity=Parameter(math.prod(views["k_cache"].shape[:2])) if "k_cache" in views else None,
        # A cache for each request has a page size for each length, so only powers of two are compiled in.
        page_size=page_size if page_size == triton.next_power_of_2(page_size) else Parameter(page_size),
        chunks=Parameter(chunks or "tokens") if backward else None,
    )
    arguments = (heads("q"), heads("k"), heads("v"), angles, tokens, _spec(layout, misaligned, tile, target))
    return Program(kernels.norm_backward_kernel if backward else kernels.rotate_kernel, arguments, tile.warps, chunks)


def _is_paged(cache: View | None) -> bool:
    return cache is not None and cache.shape[0] > 1


def _is_double(layout: Layout) -> bool:
    return any(layout.views[name].dtype == torch.float64 for name in ("q", "q_out", "q_grad") if name in layout.views)


def _alignment(view: View, address: int) -> int:
    """In bytes, of every row of an operand."""
    if not view.strides or view.strides[-1] != 1:
        return view.dtype.itemsize
    strides = [stride * view.dtype.itemsize for stride in (*view.token_strides, *view.strides[:-1])]
    return math.gcd(VECTOR_BYTES, address, *strides)


def _operand(name: str, view: View, address: int) -> Operand:
    # Only what vector accesses need is compiled in, so that other lengths and slices share a kernel.
    vectors = name not in ("positions", "offsets", "slots", "k_scale", "v_scale")
    alignment = _alignment(view, address) if vectors else view.dtype.itemsize
    divisibility = max(alignment // view.dtype.itemsize, 1)
    strides: list[Any] = [Parameter(stride, divisibility=divisibility) for stride in view.strides]
    if vectors and view.strides[-1] == 1:
        strides[-1] = 1
    if name not in ("cos", "sin") and len(strides) > 1 and view.strides[-2] in (0, view.shape[-1]):
        strides[-2] = view.strides[-2]  # Adjacent heads then cost no arithmetic, and a shared weight one load.
    return Operand(
        Parameter(name, f"*{TYPE_NAMES[view.dtype]}", alignment),
        tuple([Parameter(stride, divisibility=divisibility) for stride in view.token_strides]),
        tuple(strides),
    )


def _heads_specs(layout: Layout, tile: Tile, threads: int) -> tuple[int, dict[str, HeadsSpec]]:
    """The tokens in a group, and how blocks share out a group's q, k and v."""
    views, options, pairs, widths = layout.views, layout.options, layout.pairs, widths_read(layout)
    elements = threads * max(tile.bytes_a_thread // views["q"].dtype.itemsize, 2)
    repeat = 1 if options.pairing == "across" else tile.repeat
    repeats = {name: math.gcd(repeat, views[name].shape[0]) for name in widths}
    steps = {name: views[name].shape[0] // repeats[name] for name in widths}
    rows = {name: max(elements // (triton.next_power_of_2(widths[name]) * repeats[name]), 1) for name in widths}
    # The fewest tokens whose heads fill whole blocks, whatever the head counts are.
    group = max(rows[name] // (1 if tile.by_head else math.gcd(rows[name], steps[name])) for name in widths)

    specs = {}
    for name in widths:
        dim, cache = views[name].shape[1], views.get(f"{name}_cache")
        start = {"q": options.q_start, "k": options.k_start, "v": 0}[name]
        # Triton gives a part with fewer values than threads to several threads at once.
        changed = [pairs] if options.eps is None else [pairs, start, dim - start - 2 * pairs]
        shared = any(0 < rows[name] * part < threads for part in changed)
        specs[name] = HeadsSpec(
            repeat=repeats[name],
            step=steps[name],
            dim=dim,
            rows=rows[name],
            blocks=group * steps[name] // rows[name],
            start=start,
            pairs=0 if name == "v" else pairs,
            moves_rest=moves_rest(layout, name),
            inplace=options.inplace and name != "v" and f"{name}_out" in views,
            fp8_mantissa=FP8_MANTISSAS.get(cache.dtype, 0) if cache else 0,
            paged=_is_paged(cache),
            fence=name != "v" and (shared or options.out_pairing not in (None, options.pairing)),
        )
    return group, specs


def _spec(layout: Layout, misaligned: Mapping[str, int], tile: Tile, target: GPUTarget | None) -> Spec:
    views, options, pairs = layout.views, layout.options, layout.pairs
    backward = "q_grad" in views
    transpose = options.transpose != backward
    table_pairing = options.out_pairing or options.pairing
    source, destination = (table_pairing, options.pairing) if transpose else (options.pairing, table_pairing)
    group, heads = _heads_specs(layout, tile, tile.warps * (target.warp_size if target else 32))

    interleaved = "interleaved" in (source, destination)
    written = [name for name in ("q", "q_out") if name in views]
    vector = min(_alignment(views[name], misaligned.get(name, 0)) // views[name].dtype.itemsize for name in written)
    vector = max(math.gcd(vector, options.q_start, 2 * pairs if source == destination == "interleaved" else pairs), 1)
    capability = target.arch if target and target.backend == "cuda" else 0
    return Spec(
        q=heads["q"],
        k=heads.get("k"),
        v=heads.get("v"),
        group=group,
        blocks=sum(spec.blocks for spec in heads.values()),
        by_head=backward or tile.by_head,
        positions_first=tile.positions_first,
        small_index=len(layout.token_shape) == 1 or math.prod(layout.token_shape) < 2**31,
        vector=max(vector, 2) if interleaved else vector,
        pair_vector=max(vector // 2, 1) if interleaved else vector,
        across=options.pairing == "across",
        reads_adjacent=source == "interleaved",
        writes_adjacent=destination == "interleaved",
        table_per_element="cos" in views and views["cos"].shape[1] != pairs,
        table_adjacent=table_pairing == "interleaved",
        n_axes=views["positions"].shape[0] if "positions" in views else 0,
        negate_sin=options.inverse != transpose,
        transpose=transpose,
        stepwise=options.stepwise,
        double=_is_double(layout),
        factor=unpack_frequencies(options.frequencies)[1] if options.frequencies else 1.0,
        position_divisor=options.position_divisor,
        eps=options.eps,
        weight_offset=options.weight_offset,
        nvidia=capability > 0,
        pdl=capability >= 90,
        native_fp8=capability >= 89,
        interpreted=target is None,
    )
