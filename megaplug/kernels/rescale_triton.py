"""One program a tile, which is read once and written in either order or both."""

import torch
import triton
import triton.language as tl
from torch import Tensor

SIDE = 128


@triton.jit
def rescale_kernel(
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
    across = tl.cdiv(width, SIDE)
    columns = (tl.program_id(0) % across).to(tl.int64) * SIDE + tl.arange(0, SIDE)[None, :]
    rows = (tl.program_id(0) // across).to(tl.int64) * SIDE + tl.arange(0, SIDE)[:, None]
    inside = (rows < height) & (columns < width)
    values = tl.load(matrix_ptr + rows * row_stride + columns, mask=inside).to(tl.float32)
    values *= tl.load(scales_ptr + rows * scales_stride, mask=rows < height)
    if by_row_ptr is not None:  # the conversion to FP8 saturates
        tl.store(by_row_ptr + rows * width + columns, values, mask=inside)
    if by_column_ptr is not None:
        rounded = values.to(by_column_ptr.dtype.element_ty)
        tl.store(by_column_ptr + columns * height + rows, rounded, mask=inside)


def launch(matrix: Tensor, scales: Tensor, by_row: Tensor | None, by_column: Tensor | None) -> None:
    both_fp8 = by_row is not None and by_column is not None and by_row.element_size() == 1
    if both_fp8 and matrix.dtype != torch.bfloat16:
        # From fp32, Triton 3.6 on an H100 garbles the columns if one launch writes both.
        launch(matrix, scales, by_row, None)
        launch(matrix, scales, None, by_column)
        return
    matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    height, width = matrix.shape
    strides = matrix.stride(0), scales.stride(0) if scales.ndim else 0
    with torch.cuda.device_of(matrix):
        rescale_kernel[(-(-width // SIDE) * -(-height // SIDE),)](
            matrix, scales, by_row, by_column, height, width, *strides, SIDE, num_warps=8
        )
