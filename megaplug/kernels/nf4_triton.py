"""One program for a tile of rows and one block of columns, so each row has a single scale."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug.kernels.nf4 import BLOCK, Adapter

ROWS, WARPS = 64, 4
DEPTH = tl.constexpr(16)  # of the adapter's rank at a time


@triton.jit
def nf4_unpack_kernel(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    down_ptr: tl.tensor,
    up_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scaling: tl.tensor,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside, columns = rows < height, block * BLOCK + tl.arange(0, BLOCK)[None, :]
    pairs = block * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
    codes = tl.load(codes_ptr + rows * (WIDTH // 2) + pairs, inside, 0)
    levels = tl.load(levels_ptr + tl.interleave(codes >> 4, codes & 15).to(tl.int32))
    weight = levels * tl.load(scales_ptr + rows * (WIDTH // BLOCK) + block, inside, 0.0)
    if RANK:
        change = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in range(0, RANK, DEPTH):
            depths = start + tl.arange(0, DEPTH)
            has_depth = depths < RANK
            up = tl.load(up_ptr + rows * RANK + depths[None, :], inside & has_depth[None, :], 0.0)
            down = tl.load(down_ptr + depths[:, None] * WIDTH + columns, has_depth[:, None], 0.0)
            change = tl.dot(up, down, change, input_precision="ieee")
        weight += scaling * change
    tl.store(weight_ptr + rows * WIDTH + columns, weight, inside)


def launch(
    codes: Tensor, scales: Tensor, levels: Tensor, adapter: Adapter | None, dtype: torch.dtype
) -> Tensor:
    height, width = len(codes), 2 * codes.shape[1]
    weight = codes.new_empty(height, width, dtype=dtype)
    down, up, scaling = adapter or (levels[:0], levels[:0], 0.0)
    with torch.cuda.device_of(codes):
        nf4_unpack_kernel[(width // BLOCK, triton.cdiv(height, ROWS))](
            *(codes, scales, levels, down.contiguous(), up.contiguous(), weight, scaling),
            *(height, width, len(down), ROWS, BLOCK),
            num_warps=WARPS,
        )
    return weight
