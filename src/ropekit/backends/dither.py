"""The numbers behind `shift`'s rounding, which all backends share. `reference/shift.py` defines it."""

import torch

# Of the mantissa. Wider dtypes round to nearest: they resolve the slowest pair's step.
KEPT_BITS = {
    torch.float16: 10,
    torch.bfloat16: 7,
    torch.float8_e4m3fn: 3,
    torch.float8_e4m3fnuz: 3,
    torch.float8_e5m2: 2,
    torch.float8_e5m2fnuz: 2,
}
COLUMN_STEP, FIRST_MIX, SECOND_MIX = 0x61C88647, 0x21F0AAAD, 0x735A2D97  # odd, and below 2^31
