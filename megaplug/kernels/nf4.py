"""Unpacks a weight from NF4, and adds a LoRA adapter's product to it on the way.

The weight has to be unpacked and rounded for each pass anyway. With the adapter added before that
rounding, one matmul serves both, and is as exact as the two that it replaces.

Codes are (rows, width / 2) bytes, the first of two in the high half. Scales are (rows, width / 64).
"""

import functools

import torch
from torch import Tensor

from megaplug.kernels.support import has_kernels

BLOCK = 64  # weights that share a scale
Adapter = tuple[Tensor, Tensor, float]  # down (rank, width), up (rows, rank), and their scaling


def unpack(codes: Tensor, scales: Tensor, adapter: Adapter | None, dtype: torch.dtype) -> Tensor:
    if has_kernels(codes):
        from megaplug.kernels import nf4_triton

        return nf4_triton.launch(codes, scales, levels_on(codes.device), adapter, dtype)
    shape = len(codes), 2 * codes.shape[1]
    packed = codes.view(-1, 1), scales.flatten().float()
    held = dtype if adapter is None else torch.float32
    weight: Tensor = torch.ops.bitsandbytes.dequantize_4bit(*packed, BLOCK, "nf4", shape, held)
    if adapter is None:
        return weight.view(shape)
    down, up, scaling = adapter
    return weight.view(shape).addmm_(up.float(), down.float(), alpha=scaling).to(dtype)


@functools.cache
def levels_on(device: torch.device) -> Tensor:
    """What each of the 16 codes stands for."""
    from bitsandbytes.functional import get_4bit_type

    levels: Tensor = get_4bit_type("nf4", device)
    return levels
