"""Rounds a block of columns one by one, passing each one's errors on to those that are left.

Its reference is `quantization/feedback.py`, which launches nine tiny kernels for each column. Rows
do not meet, so here a program keeps some rows' whole block in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

VALUES = 2048  # in a program


@triton.jit
def column_rounding_kernel(
    block_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    steps_ptr: tl.tensor,
    feedback_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    matrix, own = tl.program_id(1).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns, inside = tl.arange(0, COLUMNS), own < rows
    places = matrix * stride + columns[:, None] * rows + own[None, :]
    block = tl.load(block_ptr + places, inside[None, :], 0.0)
    for at in range(COLUMNS):
        column = tl.sum(tl.where(columns[:, None] == at, block, 0.0), 0)
        step = tl.load(steps_ptr + (matrix * COLUMNS + at) * rows + own, inside, 0.0)
        position = tl.where(step != 0, tl.div_rn(column, tl.where(step != 0, step, 1.0)), 0.0)
        tl.store(positions_ptr + matrix * stride + at * rows + own, position, inside)
        level = tl.where(position > LOWEST, tl.minimum(position, HIGHEST), LOWEST)
        if levels_ptr is None:
            level = (level + 12582912.0) - 12582912.0  # beside 1.5 x 2^23, fp32 has no fractions
        else:
            level = tl.load(levels_ptr + ((level - LOWEST) * 2).to(tl.int32))
        error = (column - level * step)[None, :]
        shares = tl.load(feedback_ptr + (matrix * COLUMNS + at) * COLUMNS + columns)[:, None]
        block = tl.where(columns[:, None] > at, block - shares * error, block)
        block = tl.where(columns[:, None] == at, error, block)
    tl.store(block_ptr + places, block, inside[None, :])


def launch(
    block: Tensor,
    positions: Tensor,
    steps: Tensor,
    feedback: Tensor,
    ends: tuple[int, int],
    levels: Tensor | None,
) -> None:
    """`block` becomes its errors. It and `positions` are slices of (stack, columns, rows) tensors.

    The grid has every integer between its `ends`, or else `levels` has the nearest for each half.
    """
    stack, columns, rows = block.shape
    share = VALUES // columns
    with torch.cuda.device_of(block):
        column_rounding_kernel[triton.cdiv(rows, share), stack](
            *(block, positions, steps.contiguous(), feedback.contiguous(), levels),
            *(rows, block.stride(0), *ends, columns, share),
        )
