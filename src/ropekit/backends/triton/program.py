"""From a layout and a tile to a kernel with its spec and arguments. Needs no GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from ...call.constants import fixed_point_turns, unpack_frequencies
from ...call.description import Options
from ...call.layout import Growing, Layout, View, unit_of
from ...call.operands import FP8, OPERANDS, PARTS, SCALE_GROUP, Kind
from ..formats import FORMATS
from .backward import norm_backward_kernel
from .kernels import rotate_kernel
from .projection import project_kernel
from .spec import Angles, MatmulSpec, SideArguments, SideSpec, Spec, Strided, Tokens
from .tiles import Matmul, Tile, heads_a_pass, moves_rest, widths_read

VECTOR_BYTES = 16
FP8_FORMATS = {dtype: FORMATS[dtype] for dtype in FP8}
TYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int32: "i32",
    torch.int64: "i64",
    **dict.fromkeys(FP8_FORMATS, "u8"),
}


class Parameter:
    """A 64-bit run-time argument: a number, a growing one, or the name of an address or of "tokens"."""

    def __init__(self, value: int | Growing | str, type_name: str = "i64", divisibility: int = 1) -> None:
        self.value, self.type_name, self.divisibility = value, type_name, divisibility


class Program(NamedTuple):
    kernel: triton.JITFunction
    arguments: tuple[Any, ...]  # nested tuples of Parameters and compile-time values; the spec is the last
    warps: int
    chunks: int | Growing  # 0 if there is a group of blocks for each group of tokens

    @property
    def spec(self) -> Spec:
        return self.arguments[-1]

    @property
    def cluster(self) -> int:
        return self.spec.matmul.split_k if self.spec.matmul else 1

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


def host_constants(layout: Layout) -> dict[str, tuple[tuple[float, ...], torch.dtype]]:
    """The values that the kernel needs uploaded, by the name of their address."""
    options = layout.options
    constants: dict[str, tuple[tuple[float, ...], torch.dtype]] = {}
    if options.axes is not None:
        constants["axes"] = (options.axes, torch.int32)
    if options.frequencies is not None:
        if _is_double(layout) or layout.views["positions"].dtype.is_floating_point:
            constants["frequencies"] = (unpack_frequencies(options.frequencies)[0], torch.float64)
        else:
            constants["turns"] = (_turn_words(options.frequencies), torch.int32)
    return constants


def _turn_words(frequencies: str) -> tuple[int, ...]:
    turns = fixed_point_turns(frequencies)
    return tuple([((value >> shift) + 2**31) % 2**32 - 2**31 for shift in (0, 32) for value in turns])


def build(
    layout: Layout,
    misaligned: Mapping[str, int],
    tile: Tile,
    target: GPUTarget | None,
    small_index: bool = True,
    pdl: bool = True,
) -> Program:
    """`misaligned` holds each address modulo 16 where that is not 0. No target stands for the interpreter."""
    views, constants = layout.views, host_constants(layout)
    spec, names = _spec(layout, misaligned, tile, target, small_index, pdl)

    def strided(name: str) -> Strided | None:
        return _strided(name, views[name], misaligned.get(name, 0)) if name in views else None

    uploaded = {name: Parameter(name, f"*{TYPE_NAMES[dtype]}", VECTOR_BYTES) for name, (_, dtype) in constants.items()}

    def side(name: str) -> SideArguments:
        parts = {part: strided(PARTS[name].get(part, "")) for part in SideArguments._fields}
        return SideArguments(**parts | ({"out": None} if name in layout.in_place else {}))

    angles = Angles(
        cos=strided("cos"),
        sin=strided("sin"),
        rows=Parameter(views["cos"].shape[0]) if "cos" in views and "positions" in views else None,
        positions=strided("positions"),
        offsets=strided("offsets"),
        inv_freq=Strided(uploaded["frequencies"], (), (1,)) if "frequencies" in constants else strided("inv_freq"),
        turns=uploaded.get("turns"),
        axes=uploaded.get("axes"),
    )
    chunks = next((view.shape[0] for name, view in views.items() if OPERANDS[name].kind is Kind.SUMS), 0)
    page_size = max([views[name].shape[1] for name in ("k_cache", "v_cache") if _is_paged(views.get(name))], default=1)
    tokens = Tokens(
        total=Parameter("tokens"),
        inner_sizes=tuple([Parameter(size) for size in layout.token_shape[1:]]),
        slots=strided("slots"),
        capacity=Parameter(math.prod(views["k_cache"].shape[:2])) if "k_cache" in views else None,
        # A cache for each request has a page size for each length, so only powers of two are compiled in.
        page_size=page_size if page_size == triton.next_power_of_2(page_size) else Parameter(page_size),
        chunks=Parameter(chunks or "tokens") if layout.is_backward() else None,
        hidden=strided("hidden"),
        hidden_scale=strided("hidden_scale"),
    )
    sides = [*map(side, names), None, None][:3]
    kernel = norm_backward_kernel if layout.is_backward() else project_kernel if tile.matmul else rotate_kernel
    return Program(kernel, (*sides, angles, tokens, spec), tile.warps, chunks)


def _is_paged(cache: View | None) -> bool:
    return cache is not None and cache.shape[0] > 1


def _is_double(layout: Layout) -> bool:
    heads = [view for name, view in layout.views.items() if OPERANDS[name].kind in (Kind.HEADS, Kind.CACHE)]
    return any(view.dtype == torch.float64 for view in heads)


def _alignment(view: View, address: int) -> int:
    """In bytes, of every row of an operand."""
    if not view.strides or view.strides[-1] != 1:
        return view.dtype.itemsize
    strides = [unit_of(stride) * view.dtype.itemsize for stride in (*view.token_strides, *view.strides[:-1])]
    return math.gcd(VECTOR_BYTES, address, *strides)


def _phase(layout: Layout, name: str, misaligned: Mapping[str, int]) -> int | None:
    table = layout.views.get(name)
    if table is None or table.shape[1] != layout.pairs or table.strides[1] != 2:
        return None
    phase, size = misaligned.get(name, 0) // table.dtype.itemsize, table.dtype.itemsize
    rows_are_aligned = (
        _alignment(table._replace(strides=(table.strides[0], 1)), 2 * layout.pairs * size) == VECTOR_BYTES
    )
    return phase if rows_are_aligned and misaligned.get(name, 0) in (0, size) else None


def _strided(name: str, view: View, address: int) -> Strided:
    # Only what vector accesses need is compiled in, so that other lengths and slices share a kernel.
    kind = OPERANDS[name].kind
    vectors = kind not in (Kind.POSITIONS, Kind.INDEX, Kind.SCALE)
    alignment = _alignment(view, address) if vectors else view.dtype.itemsize
    divisibility = max(alignment // view.dtype.itemsize, 1)
    strides: list[Parameter | int] = [Parameter(stride, divisibility=divisibility) for stride in view.strides]
    if vectors and view.strides[-1] == 1:
        strides[-1] = 1
    if kind is not Kind.TABLE and len(strides) > 1 and view.strides[-2] in (0, view.shape[-1]):
        strides[-2] = view.strides[-2]  # Adjacent heads then cost no arithmetic, and a shared weight one load.
    if kind is Kind.MATRIX:
        strides = list(view.strides)
    if kind is Kind.SCALE and view.strides[0] == 0:
        strides[0] = 0
    return Strided(
        Parameter(name, f"*{TYPE_NAMES[view.dtype]}", alignment),
        tuple([Parameter(stride, divisibility=divisibility) for stride in view.token_strides]),
        tuple(strides),
    )


def _rows(layout: Layout, tile: Tile, threads: int) -> tuple[int, dict[str, tuple[int, int, int]]]:
    """The tokens in a group, and each side's repeat, step and rows."""
    options, by_side = layout.options, {}
    for side, width in widths_read(layout).items():
        heads, itemsize = layout.sides[side].shape[-2], layout.sides[side].dtype.itemsize
        rows = threads * max(tile.bytes_a_thread // itemsize, 2) // triton.next_power_of_2(width)
        if tile.matmul:
            by_side[side] = 1, heads, tile.matmul.tokens // tile.matmul.split_k
        elif options.across_heads:
            step = heads_a_pass(heads, tile.repeat)
            by_side[side] = -(-heads // step), step, step
        else:
            most = 1 if options.pairing == "two_tensors" else max(rows // tile.warps, 1)  # A head stays in one warp.
            repeat = math.gcd(tile.repeat, heads, most)
            by_side[side] = repeat, heads // repeat, max(rows // repeat, 1)
    if tile.matmul:
        return tile.matmul.tokens, by_side
    # The fewest tokens whose heads fill whole blocks, whatever the head counts are.
    return max(rows // (1 if tile.by_head else math.gcd(rows, step)) for _, step, rows in by_side.values()), by_side


def _side_spec(
    layout: Layout, tile: Tile, side: str, group: int, threads: int, repeat: int, step: int, rows: int
) -> SideSpec:
    options, pairs, start = layout.options, layout.pairs, layout.start(side)
    if side == "v":
        options, pairs = Options(eps=options.v_eps, weight_offset=options.v_weight_offset), 0
    (heads, dim), out, cache = layout.sides[side].shape[-2:], layout.part(side, "out"), layout.part(side, "cache")
    # Triton gives a part with fewer values than threads to several threads at once.
    changed = [pairs, start, dim - start - 2 * pairs] if options.has_norm() else [pairs]
    shared = any(0 < rows * part < threads for part in changed)
    sums_in_place = options.subtract_mean or options.after_rotation or layout.is_backward()
    if 2 * pairs < dim and options.subtract_mean and options.after_rotation:
        sums_in_place = False  # Triton 3.6 fails on some of these, where it moves conversions between layouts.
    elif 2 * pairs < dim and tile.matmul and tile.matmul.split_k == 1:
        sums_in_place = True  # A wide matmul tile would spill its registers over the sums of a head's several parts.
    return SideSpec(
        heads=heads,
        repeat=repeat,
        step=step,
        dim=dim,
        rows=rows,
        blocks=group * step // rows,
        start=start,
        pairs=pairs,
        moves_rest=moves_rest(layout, side),
        has_weight=layout.part(side, "weight") is not None,
        has_bias=layout.part(side, "bias") is not None,
        in_place=side in layout.in_place and out is not None,
        out_fp8=FP8_FORMATS.get(out.dtype) if out else None,
        cache_fp8=FP8_FORMATS.get(cache.dtype) if cache else None,
        paged=_is_paged(cache),
        fence=shared or options.out_pairing not in (None, options.pairing),
        has_norm=options.has_norm(),
        eps=options.eps or 0.0,
        weight_offset=options.weight_offset,
        subtract_mean=options.subtract_mean,
        across_heads=options.across_heads,
        after_rotation=options.after_rotation,
        sums_in_place=sums_in_place and not options.across_heads,
    )


def _matmul_spec(layout: Layout, tile: Matmul) -> MatmulSpec:
    hidden, scale = layout.views["hidden"].shape[-1], layout.views.get("hidden_scale")
    values = triton.next_power_of_2(max(4, *[view.shape[-1] for view in layout.sides.values()]))
    return MatmulSpec(
        hidden=hidden,
        block_k=tile.block_k,
        split_k=tile.split_k,
        split_size=triton.cdiv(hidden, tile.split_k * tile.block_k) * tile.block_k,
        fp8=FP8_FORMATS.get(layout.views["hidden"].dtype),
        scale_group=SCALE_GROUP if scale and scale.shape[-1] > 1 else 0,
        values=values,
        sum_bytes=triton.cdiv(4 * tile.tokens * (values + 12), 1024) * 1024,
    )


def _spec(
    layout: Layout, misaligned: Mapping[str, int], tile: Tile, target: GPUTarget | None, small_index: bool, pdl: bool
) -> tuple[Spec, list[str]]:
    """The spec, and the names of the sides that the kernel is given."""
    views, options, pairs = layout.views, layout.options, layout.pairs
    source, destination = options.pairings()
    threads = tile.warps * (target.warp_size if target else 32)
    capability = target.arch if target and target.backend == "cuda" else 0
    if tile.matmul and capability < 90:  # There are no clusters.
        tile = tile._replace(matmul=tile.matmul._replace(split_k=1))
    group, by_side = _rows(layout, tile, threads)
    sides = [_side_spec(layout, tile, side, group, threads, *own) for side, own in by_side.items()]

    interleaved, lead = "interleaved" in (source, destination), next(iter(layout.sides))
    moved = [
        PARTS[lead][part] for part in (("cache",) if layout.reads_cache() else ("x", "out")) if layout.part(lead, part)
    ]
    vector = min(_alignment(views[name], misaligned.get(name, 0)) // views[name].dtype.itemsize for name in moved)
    vector = max(
        math.gcd(vector, layout.start(lead), 2 * pairs if source == destination == "interleaved" else pairs), 1
    )
    spec = Spec(
        first=sides[0],
        second=sides[1] if len(sides) > 1 else None,
        third=sides[2] if len(sides) > 2 else None,
        matmul=_matmul_spec(layout, tile.matmul) if tile.matmul else None,
        pairs=pairs,
        group=group,
        blocks=sum(side.blocks for side in sides),
        by_head=layout.is_backward() or tile.by_head,
        positions_first=tile.positions_first,
        keeps_table=tile.keeps_table and capability >= 80,
        stages=tile.stages if capability >= 80 else 1,
        small_index=small_index,
        vector=max(vector, 2) if interleaved else vector,
        pair_vector=max(vector // 2, 1) if interleaved else vector,
        two_tensors=options.pairing == "two_tensors",
        reads_adjacent=source == "interleaved",
        writes_adjacent=destination == "interleaved",
        shift=options.shift,
        dither=FORMATS.get(layout.sides[lead].dtype) if options.shift else None,
        reads_cache=layout.reads_cache(),
        table_per_element="cos" in views and views["cos"].shape[1] != pairs,
        table_adjacent=(options.out_pairing or options.pairing) == "interleaved",
        cos_phase=_phase(layout, "cos", misaligned),
        sin_phase=_phase(layout, "sin", misaligned),
        angles_by_head=layout.angles_by_head(),
        n_axes=views["positions"].shape[0] if "positions" in views else 0,
        inverse=options.inverse,
        transpose=options.transpose,
        stepwise=options.stepwise,
        double=_is_double(layout),
        factor=unpack_frequencies(options.frequencies)[1] if options.frequencies else 1.0,
        position_divisor=options.position_divisor,
        nvidia=capability > 0,
        pdl=capability >= 90 and pdl,
        native_fp8=capability >= 89,
        pairs_floats=capability >= 100,
        interpreted=target is None,
    )
    return spec, ["q", "k"] if spec.two_tensors else list(by_side)
