"""One tile of `x @ weight.T`, which the sampler and the loss both reduce before it leaves the chip.

Operands are read through tensor descriptors: by the copy engine from Hopper on, and by plain loads
before. Either way, what lies past an edge reads as zero.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

LOG2_E = tl.constexpr(1.4426950408889634)  # tl.exp2 is one instruction, and tl.exp five
ALIGNMENT_BYTES = 16  # what a descriptor asks of every row
_SPARE_BYTES = 8 * 1024  # shared memory for barriers and reductions


@triton.jit
def add_product(
    tile: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """An fp32 `tile`, plus the part of `x @ weight.T` that starts at that row and column."""
    DEPTH: tl.constexpr = x.block_shape[1]
    for start in range(0, WIDTH, DEPTH):
        left, right = x.load([first_row, start]), weight.load([first_column, start])
        tile = tl.dot(left, right.T, tile, input_precision="ieee")
    return tile


@triton.jit
def add_gathered(
    tile: tl.tensor,
    lefts: tl.tensor,
    rights: tl.tensor,
    has_column: tl.tensor,
    WIDTH: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    has_row: tl.tensor = None,
) -> tl.tensor:
    """The same by pointers to the tile's rows of `x` and to its columns of the weight.

    `has_column` and `has_row` are None if all of those are to be read.
    """
    for start in range(0, WIDTH, DEPTH):
        depths = start + tl.arange(0, DEPTH)
        inside = (depths < WIDTH) | (WIDTH % DEPTH == 0)
        has_left, has_right = inside[None, :], inside[:, None]
        if has_row is not None:
            has_left = has_left & has_row[:, None]
        left = tl.load(lefts[:, None] + depths[None, :], has_left, 0.0)
        if has_column is not None:
            has_right = has_right & has_column[None, :]
        right = tl.load(rights[None, :] + depths[:, None] * INPUT_STRIDE, has_right, 0.0)
        tile = tl.dot(left, right, tile, input_precision="ieee")
    return tile


@triton.jit
def fast_sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.fdiv(1.0, 1 + tl.exp2(x * -LOG2_E))


@triton.jit
def logits_tile(
    x: tl.tensor,
    weight: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    vocab: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """(rows, columns) logits in fp32, with minus infinity past the vocabulary."""
    ROWS: tl.constexpr = x.block_shape[0]
    TILE: tl.constexpr = weight.block_shape[0]
    padding = tl.where(first_column + tl.arange(0, TILE) < vocab, 0.0, float("-inf"))
    tile = padding[None, :].broadcast_to(ROWS, TILE)
    return add_product(tile, x, weight, first_row, first_column, WIDTH)


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    @classmethod
    def of(cls, x: Tensor, stores: bool = False) -> "Tiling":
        """The shape that was fastest on an H100, or the next that fits in shared memory.

        A kernel that `stores` a tile while it loads the next needs room for both.
        """
        rows = len(x)
        if x.dtype == torch.float32:
            choices = [cls(16 if rows <= 16 else 64, 128, 32, 4, 3)]
        elif rows <= 64:
            choices = [cls(16 if rows <= 16 else 64, 128, 128, 4, 4)]
        else:
            choices = [cls(128, 256, 64, 8, 4), cls(128, 256, 64, 8, 3), cls(128, 128, 64, 8, 3)]
        choices += [cls(min(choices[0].rows, 64), 128, 32, 4, stages) for stages in (3, 2)]
        return first_to_fit(choices, x, stores)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.rows, self.columns, self.depth

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}

    def operands(self, x: Tensor, weight: Tensor) -> tuple[TensorDescriptor, TensorDescriptor]:
        return descriptor_of(x, self.rows, self.depth), descriptor_of(
            weight, self.columns, self.depth
        )


def first_to_fit(choices: Iterable[Tiling], x: Tensor, stores: bool = False) -> Tiling:
    room = (limits(x.device)[1] - _SPARE_BYTES) // x.dtype.itemsize
    return next(
        tiling
        for tiling in choices
        if tiling.stages * (tiling.rows + tiling.columns) * tiling.depth
        <= room - stores * tiling.rows * tiling.columns
    )


@functools.cache
def limits(device: torch.device) -> tuple[int, int]:
    """A device's multiprocessors, and the bytes of shared memory that one program may have."""
    if device.type != "cuda":  # Triton's interpreter
        return 2, 227 * 1024
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count, properties.shared_memory_per_block_optin


def aligned_empty(like: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """A matrix whose rows a descriptor can address, whatever their length."""
    padding = -columns % (ALIGNMENT_BYTES // dtype.itemsize)
    return like.new_empty((rows, columns + padding), dtype=dtype)[:, :columns]


def descriptor_of(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """Blocks of a matrix, or of a copy if its rows are not aligned."""
    offsets = matrix.data_ptr() | matrix.stride(0) * matrix.element_size()
    if offsets % ALIGNMENT_BYTES or matrix.stride(1) != 1 or matrix.stride(0) < matrix.shape[1]:
        matrix = aligned_empty(matrix, len(matrix), matrix.shape[1], matrix.dtype).copy_(matrix)
    return TensorDescriptor.from_tensor(matrix, [rows, columns])
