"""Rounds a matrix to 8 bits, in the two orders in which FP8 matmuls want their operands."""

import torch
from torch import Tensor

from megaplug.kernels.support import has_kernels

SIZE_STEP = 16  # an FP8 matmul's sizes must be multiples of this


def quantise(
    matrix: Tensor, scales: Tensor, dtype: torch.dtype, by_row: bool = True
) -> tuple[Tensor, Tensor]:
    """`scales[:, None] * matrix`, saturated, stored row by row and column by column.

    Without `by_row`, both results are the second.
    """
    if has_kernels(matrix):
        from megaplug.kernels import fp8_triton

        return fp8_triton.launch(matrix, scales, dtype, by_row)
    return reference(matrix, scales, dtype, by_row)


def reference(
    matrix: Tensor, scales: Tensor, dtype: torch.dtype, by_row: bool
) -> tuple[Tensor, Tensor]:
    largest = torch.finfo(dtype).max
    rounded = (matrix.float() * scales[:, None]).clamp(-largest, largest).to(dtype)
    by_column = rounded.T.contiguous().T
    return rounded if by_row else by_column, by_column
