"""Proving that views keep tokens, heads and a head's values in their places. The number of tokens is symbolic."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from . import Refused, allowed
from .graph import Node
from .match import Match
from .norms import Norm, checked, norm_at
from .record import Record, holds, same
from .rotations import views_between
from .rows import order_of

_MIXED = "moves values between tokens or heads"


class Heads(NamedTuple):
    """One of q, k and v, as `[tokens, heads, dim]`."""

    record: Record
    tokens: Any
    heads: int
    dim: int
    dtype: torch.dtype

    def source(self, node: Node, later: Sequence[Node] = ()) -> Node:
        """The earliest node that holds its values. `later` are views of it that must keep the order too."""
        start, steps = views_between(node, lambda _: False)
        chain = [start, *steps]
        while chain and self.record[chain[0]].dtype != self.dtype:
            del chain[0]
        if not chain or not self._keep_order([*chain, *later]):
            raise Refused(_MIXED if chain else "computes q, k or v in another dtype than the model's")
        if self._has_heads_first(chain[0]) and not self._has_heads(chain[0]):
            raise Refused(_MIXED)
        return chain[0]

    def source_of(self, match: Match) -> Node:
        x, result = match.rotation.x, match.rotation.result
        # The rotation's result has the order of its x, whichever steps made it.
        is_ordered = not self._has_heads_first(x) or same(self._sizes(x), self._sizes(result))
        if not (self._has_heads(x) and is_ordered and self._keep_order([result, *match.views_after])):
            raise Refused("rotates something other than whole heads")
        return self.source(match.x, match.views)

    def normed_source(self, node: Node) -> tuple[Node, Norm | None]:
        """The node's source, or that of its plain RMSNorm of each head."""
        start, views = views_between(node, lambda _: False)
        norm = (found := norm_at(start)) and checked(found, self.record, self.dtype)
        if norm and not norm.subtract_mean and norm.bias is None and same(self.record[norm.x].shape[-1], self.dim):
            is_by_head = norm.weight is not None and len(self.record[norm.weight].shape) > 1
            if not is_by_head and self._keep_order([norm.result, *views]):
                return self.source(norm.x), norm
        return self.source(node), None

    def is_view(self, node: Node, of: Node) -> bool:
        """Whether it is the same values, token by token."""
        start, steps = views_between(node, lambda each: each is of)
        return start is of and self._keep_order([start, *steps]) and not self._has_heads_first(node)

    def by_token(self, node: Node) -> Node:
        """A source as `[tokens, heads, dim]`."""
        if self._has_heads_first(node):
            return Node(
                "transpose", "transpose", (Node("reshape", "reshape", (node, (self.heads, -1, self.dim))), 0, 1)
            )
        is_so = same(self.record[node].shape, (self.tokens, self.heads, self.dim))
        return node if is_so else Node("reshape", "reshape", (node, (-1, self.heads, self.dim)))

    def like(self, by_token: Node, node: Node) -> Node:
        """The reverse: in the node's shape and dtype."""
        meta = self.record[node]
        result = Node("transpose", "transpose", (by_token, 0, 1)) if self._has_heads_first(node) else by_token
        return Node("to", "to", (Node("reshape", "reshape", (result, tuple(meta.shape))), meta.dtype))

    def _sizes(self, node: Node) -> tuple[Any, ...]:
        return _squeezed(self.record[node].shape)

    def _has_heads(self, node: Node) -> bool:
        orders = (self.tokens, self.heads, self.dim), (self.heads, self.tokens, self.dim)
        return any(same(self._sizes(node), _squeezed(order)) for order in orders)

    def _has_heads_first(self, node: Node) -> bool:
        return is_concrete_int(self._sizes(node)[0])

    def _keep_order(self, chain: Sequence[Node]) -> bool:
        """Shapes with the tokens first may be reshaped at will. Only a transpose leads to or from the others."""
        for old, new in itertools.pairwise(chain):
            after = self.record[new]
            reads_bits = new.op in allowed.RESHAPES and self.record[new.args[0]].dtype != after.dtype
            if reads_bits or not holds(after.dtype, self.dtype):
                return False
            if new.op in allowed.PERMUTES:
                if order_of(new, len(after.shape))[-1] != len(after.shape) - 1 or len(self._sizes(new)) > 3:
                    return False
            elif (self._has_heads_first(old) or self._has_heads_first(new)) and not same(*map(self._sizes, (old, new))):
                return False
        return True


def _squeezed(shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([size for size in shape if not same(size, 1)])
