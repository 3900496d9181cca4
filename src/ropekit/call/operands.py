"""The one table of a call's tensors. Validation, layouts, plans, overlap, gradients and sharding all read it."""

from __future__ import annotations

import enum
from typing import NamedTuple

import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
SCALE_GROUP = 128  # values of the hidden size that share an FP8 scale, unless all do
INDICES = (torch.int32, torch.int64)
POSITIONS = (*INDICES, torch.float32, torch.float64)


class Kind(enum.Enum):
    """How an operand is laid out. The values are its axes in a `View`, after any token axes."""

    HEADS = "[heads, dim] for each token"
    TABLE = "[rows, width] with positions; without, [1 or heads, width] for each token"
    POSITIONS = "[n_axes] for each token"
    INDEX = "[] for each token"
    PAIRS = "[pairs]"
    WEIGHT = "[heads, dim]"
    MATRIX = "[heads, dim, hidden], or the groups of a matrix's scale"
    SCALE = "[heads]"
    CACHE = "[pages, page_size, heads, dim], with one page if the slots are evenly spaced"
    SUMS = "[chunks, heads, dim]"


class Operand(NamedTuple):
    kind: Kind
    side: str | None = None  # "q", "k" or "v"; None if it serves them all
    part: str | None = None  # its field in that `Side`
    written: bool = False
    differentiable: bool = False


SIDES = ("q", "k", "v")
OPERANDS = {
    "q": Operand(Kind.HEADS, "q", "x", differentiable=True),
    "k": Operand(Kind.HEADS, "k", "x", differentiable=True),
    "cos": Operand(Kind.TABLE, differentiable=True),
    "sin": Operand(Kind.TABLE, differentiable=True),
    "positions": Operand(Kind.POSITIONS),
    "offsets": Operand(Kind.INDEX),
    "inv_freq": Operand(Kind.PAIRS),
    "q_weight": Operand(Kind.WEIGHT, "q", "weight", differentiable=True),
    "k_weight": Operand(Kind.WEIGHT, "k", "weight", differentiable=True),
    "q_bias": Operand(Kind.WEIGHT, "q", "bias", differentiable=True),
    "k_bias": Operand(Kind.WEIGHT, "k", "bias", differentiable=True),
    "v": Operand(Kind.HEADS, "v", "x"),
    "v_weight": Operand(Kind.WEIGHT, "v", "weight"),
    "q_out": Operand(Kind.HEADS, "q", "out", written=True),
    "k_out": Operand(Kind.HEADS, "k", "out", written=True),
    "v_out": Operand(Kind.HEADS, "v", "out", written=True),
    "q_out_scale": Operand(Kind.SCALE, "q", "out_scale"),
    "k_out_scale": Operand(Kind.SCALE, "k", "out_scale"),
    "v_out_scale": Operand(Kind.SCALE, "v", "out_scale"),
    "k_cache": Operand(Kind.CACHE, "k", "cache", written=True),
    "v_cache": Operand(Kind.CACHE, "v", "cache", written=True),
    "slots": Operand(Kind.INDEX),
    "k_scale": Operand(Kind.SCALE, "k", "scale"),
    "v_scale": Operand(Kind.SCALE, "v", "scale"),
    "q_grad": Operand(Kind.HEADS, "q", "grad"),
    "k_grad": Operand(Kind.HEADS, "k", "grad"),
    "q_sums": Operand(Kind.SUMS, "q", "sums", written=True),
    "k_sums": Operand(Kind.SUMS, "k", "sums", written=True),
    "q_bias_sums": Operand(Kind.SUMS, "q", "bias_sums", written=True),
    "k_bias_sums": Operand(Kind.SUMS, "k", "bias_sums", written=True),
    "hidden": Operand(Kind.HEADS),
    "q_matrix": Operand(Kind.MATRIX, "q", "matrix"),
    "k_matrix": Operand(Kind.MATRIX, "k", "matrix"),
    "v_matrix": Operand(Kind.MATRIX, "v", "matrix"),
    "q_matrix_bias": Operand(Kind.WEIGHT, "q", "matrix_bias"),
    "k_matrix_bias": Operand(Kind.WEIGHT, "k", "matrix_bias"),
    "v_matrix_bias": Operand(Kind.WEIGHT, "v", "matrix_bias"),
    "hidden_scale": Operand(Kind.HEADS),
    "q_matrix_scale": Operand(Kind.MATRIX, "q", "matrix_scale"),
    "k_matrix_scale": Operand(Kind.MATRIX, "k", "matrix_scale"),
    "v_matrix_scale": Operand(Kind.MATRIX, "v", "matrix_scale"),
}

# Each side's operands, by part.
PARTS = {side: {str(o.part): name for name, o in OPERANDS.items() if o.side == side} for side in SIDES}
WRITTEN = tuple([name for name, operand in OPERANDS.items() if operand.written])
