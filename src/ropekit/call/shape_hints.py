"""For a shape that is refused, the forms that would work. Each function gives the end of an error's message."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .description import Call, Side


def follows(shape: Sequence[int], tokens: Sequence[int], match_last: bool = True) -> bool:
    """Whether `shape` broadcasts to the token axes. A last axis of 1 is more often a mistake than meant."""
    sizes = zip(shape[::-1], tokens[::-1])  # noqa: B905
    fits = len(shape) <= len(tokens) and all([size == full or size == 1 for size, full in sizes])
    return fits and not (match_last and len(tokens) > 0 and (len(shape) == 0 or shape[-1] != tokens[-1]))


def for_token_axes(call: Call, operand: str, name: str) -> str:
    shape, tokens, is_table = call.token_shape(operand), call.token_shape(), operand == "cos"
    lead, ways = call.lead(), []
    if lead != "slots":
        for other in _with_other_head_axes(call):
            if _fits(other, operand):
                ways.append(f"if {lead}'s heads are on axis {other.options.head_axis}, pass that as head_axis")
    leading = (*shape, *[1] * (len(tokens) - len(shape)))
    if follows(leading, tokens, match_last=False):
        if is_table:
            like = [*leading, call.cos.shape[-1]]
            like.insert(call.options.head_axis % (len(like) + 1), 1)
            ways.append(f"for {lead} as [seq, batch, ...], lay the tables out like it: cos.view({like})")
        else:
            axes = [-1] * (call.options.axes is not None)
            form = f"{name}.view({[*axes, *leading]}).expand({[*axes, *tokens]})"
            ways.append(f"for {lead} as [seq, batch, ...], pass {form}; start positions need a range added")
    if is_table and not ways:
        ways += _for_table_length(shape, tokens)
    if call.options.shift and len(shape) == 1 and len(tokens) == 2 and shape[0] == tokens[0]:
        ways = ["for one distance for each sequence, pass delta[:, None]"]
    return _listed(ways or [f"pass it with token axes {list(tokens)}"])


def _for_table_length(shape: Sequence[int], tokens: Sequence[int]) -> list[str]:
    differing = [(size, full) for size, full in zip(shape[::-1], tokens[::-1], strict=False) if size not in (1, full)]
    rows, length = differing[0] if differing else (1, tokens[-1] if tokens else 1)
    if rows > length:
        return [f"slice the tables to the {length} rows that apply, or pass positions with a table [rows, width]"]
    if rows < length:
        return [
            f"if {length - rows} tokens do not rotate, rotate a slice of the other {rows}, "
            "or pad the tables with rows of cos 1 and sin 0"
        ]
    return []


def for_table_heads(call: Call, side: Side) -> str:
    ways = [f"if {side.name}'s heads are on axis {other.options.head_axis}, pass that as head_axis"
            for other in _with_other_head_axes(call) if _fits(other, "cos")]  # fmt: skip
    return _listed([*ways, f"give the tables 1 head or {side.heads}, in a call each for q and k if those differ"])


def for_other_side(call: Call, x: Tensor) -> str:
    lead = getattr(call, call.lead())
    differing = [dim for dim in range(x.dim() - 1) if x.dim() == lead.dim() and x.shape[dim] != lead.shape[dim]]
    ways = [f"if the heads are on axis {dim}, pass that as head_axis" for dim in differing if len(differing) == 1]
    return _listed([*ways, "if q and k differ in length, rotate each in its own call, with None for the other"])


def for_cache(name: str, cache: Tensor, side: Side) -> str:
    if cache.dim() != 4 or cache.shape[1] != side.heads:
        return ""
    return f". For [batch, heads, seq, dim], pass the view {name}.transpose(1, 2): a slot is then b * seq + position"


def for_no_positions(call: Call) -> str:
    tokens, axes = call.token_shape(), call.options.axes
    if axes is not None:
        return f"; with axes, pass positions of shape {[max(axes) + 1, *tokens]}"
    return f"; for tokens counted from 0, pass torch.arange({tokens[-1] if tokens else 1}, device={call.lead()}.device)"


def for_position_axes(call: Call, name: str) -> str:
    missing = len(call.token_shape()) + 1 - call.positions.dim()
    if call.options.shift and missing > 0:
        return f"; to move every axis alike, pass delta[{'None, ' * missing}...]"
    if missing < 1 or call.positions.dim() < 2:
        return ""
    return f"; if it is [n_axes, seq] and holds for the whole batch, pass {name}[:{', None' * missing}]"


def _fits(call: Call, operand: str) -> bool:
    if call.tables_have_heads():
        return follows(call.cos.shape[:-1], getattr(call, call.lead()).shape[:-1], match_last=False)
    return follows(call.token_shape(operand), call.token_shape())


def _with_other_head_axes(call: Call) -> list[Call]:
    rank = getattr(call, call.lead()).dim()
    others = [axis for axis in range(rank - 1) if axis != call.options.head_axis % rank]
    return [call._replace(options=call.options._replace(head_axis=axis)) for axis in others]


def _listed(ways: list[str]) -> str:
    return "".join([f". {way[0].upper()}{way[1:]}" for way in ways])
