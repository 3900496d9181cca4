"""The dtypes of 16 bits or fewer, and the hash with which `shift` rounds to them (see `reference/shift.py`)."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Format:
    mantissa: int  # bits
    bias: int
    largest: float
    fnuz: bool = False  # whether the byte of negative zero is the only NaN, as on AMD's MI300


FORMATS = {
    torch.float16: Format(10, 15, 65504.0),
    torch.bfloat16: Format(7, 127, torch.finfo(torch.bfloat16).max),
    torch.float8_e4m3fn: Format(3, 7, 448.0),
    torch.float8_e5m2: Format(2, 15, 57344.0),
    torch.float8_e4m3fnuz: Format(3, 8, 240.0, fnuz=True),
    torch.float8_e5m2fnuz: Format(2, 16, 57344.0, fnuz=True),
}
COLUMN_STEP, FIRST_MIX, SECOND_MIX = 0x61C88647, 0x21F0AAAD, 0x735A2D97  # odd, and below 2^31
