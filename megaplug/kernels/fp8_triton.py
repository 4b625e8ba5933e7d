"""One program a tile, which is read once and written in both orders."""

import torch
import triton
import triton.language as tl
from torch import Tensor

SIDE = 128


@triton.jit
def quantise_kernel(
    matrix_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    by_row_ptr: tl.tensor,
    by_column_ptr: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    scales_stride: tl.tensor,
    SIDE: tl.constexpr,
) -> None:
    columns = tl.program_id(0).to(tl.int64) * SIDE + tl.arange(0, SIDE)[None, :]
    rows = tl.program_id(1).to(tl.int64) * SIDE + tl.arange(0, SIDE)[:, None]
    inside = (rows < height) & (columns < width)
    values = tl.load(matrix_ptr + rows * row_stride + columns, mask=inside).to(tl.float32)
    values *= tl.load(scales_ptr + rows * scales_stride, mask=rows < height)
    rounded = values.to(by_column_ptr.dtype.element_ty)  # the conversion saturates
    if by_row_ptr is not None:
        tl.store(by_row_ptr + rows * width + columns, rounded, mask=inside)
    tl.store(by_column_ptr + columns * height + rows, rounded, mask=inside)


def launch(
    matrix: Tensor, scales: Tensor, dtype: torch.dtype, by_row: bool
) -> tuple[Tensor, Tensor]:
    matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    height, width = matrix.shape
    by_column = matrix.new_empty((width, height), dtype=dtype).T
    rows = matrix.new_empty((height, width), dtype=dtype) if by_row else None
    with torch.cuda.device_of(matrix):
        quantise_kernel[triton.cdiv(width, SIDE), triton.cdiv(height, SIDE)](
            *(matrix, scales, rows, by_column, height, width, matrix.stride(0), scales.stride(0)),
            SIDE=SIDE,
            num_warps=8,
        )
    return by_column if rows is None else rows, by_column
