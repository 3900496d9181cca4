"""How many tokens the projection kernel is for. Its callers and its tiles both follow this, and it needs no Triton."""

import functools

import torch

MIN_CORES = 110  # The tiles are cut for a whole H100 or H200; the PCIe card has 114.


@functools.cache
def hopper_cores(device: int) -> int:
    """0 for a card that the tiles do not suit."""
    card = torch.cuda.get_device_properties(device)
    fits = not torch.version.hip and card.major == 9 and card.multi_processor_count >= MIN_CORES
    return card.multi_processor_count if fits else 0


def most_tokens(cores: int, heads: int, head_dim: int, packed: bool = False) -> int:
    """As many as one wave of blocks takes, each with one head. Past that cuBLAS is faster, and sooner in one matmul."""
    groups = cores // max(heads, 1)
    return (32 * min(groups, 1) if packed else 128 * groups) // (1 if head_dim <= 128 else 2)
