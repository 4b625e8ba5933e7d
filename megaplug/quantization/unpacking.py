"""Reads llama.cpp's blocks of bytes, which `packing.py` lays out, on any device.

The gguf package does the same in NumPy, in several times as long as a GPU takes to score the model.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megaplug.quantization.grids import Grid, Scales


def dequantize(data: Tensor, grid: Grid) -> Tensor:
    """(..., bytes) of uint8 -> (..., width) in fp32."""
    sizes, read = _LAYOUTS[grid.name]
    d, dmin, scales, minimums, codes = read(*data.unflatten(-1, (-1, sum(sizes))).split(sizes, -1))
    if isinstance(grid.levels, range):
        levels = codes.float().add_(grid.levels[0])
    else:
        table = torch.tensor(grid.levels, dtype=torch.float32, device=data.device)
        levels = table.index_select(0, codes.flatten().int()).view(codes.shape)
    parts = (
        part[..., None] if isinstance(part, Tensor) else data.new_full((), part)
        for part in (d, dmin, scales, minimums)
    )
    return Scales(*parts).weights(levels.unflatten(-1, (-1, grid.group_size))).flatten(-3)


def _bits(data: Tensor, first: int, count: int, apart: int) -> Tensor:
    """Undoes `packing._bits`."""
    shifts = torch.arange(0, 8, count, dtype=data.dtype, device=data.device)[:, None]
    values: Tensor = (data.unflatten(-1, (-1, 1, apart)) >> shifts) & (2**count - 1)
    return values.flatten(-3).bitwise_left_shift_(first)


def _six_bit_pairs(data: Tensor) -> tuple[Tensor, Tensor]:
    scales, minimums, cut = data.chunk(3, -1)
    return (
        torch.cat([scales & 63, (cut & 15) | (scales >> 6 << 4)], -1),
        torch.cat([minimums & 63, (cut >> 4) | (minimums >> 6 << 4)], -1),
    )


def _f16(data: Tensor) -> Tensor:
    return data.contiguous().view(torch.float16)


def _five_bits(high: Tensor, low: Tensor, apart: tuple[int, int]) -> Tensor:
    return _bits(high, 4, 1, apart[0]) | _bits(low, 0, 4, apart[1])


# Each type's fields' sizes in bytes, and from them d, dmin, the scales, the minimums and the codes.
_LAYOUTS: dict[str, tuple[list[int], Callable[..., tuple[Any, ...]]]] = {
    "Q4_0": ([2, 16], lambda d, q: (_f16(d), 0, 1, 0, _bits(q, 0, 4, 16))),
    "IQ4_NL": ([2, 16], lambda d, q: (_f16(d), 0, 1, 0, _bits(q, 0, 4, 16))),
    "Q5_0": ([2, 4, 16], lambda d, high, q: (_f16(d), 0, 1, 0, _five_bits(high, q, (1, 16)))),
    "Q5_1": (
        [2, 2, 4, 16],
        lambda d, m, high, q: (_f16(d), -_f16(m), 1, 1, _five_bits(high, q, (1, 16))),
    ),
    "Q8_0": ([2, 32], lambda d, q: (_f16(d), 0, 1, 0, q.view(torch.int8).short() + 127)),
    "Q2_K": (
        [16, 64, 2, 2],
        lambda s, q, d, dmin: (_f16(d), _f16(dmin), s & 15, s >> 4, _bits(q, 0, 2, 32)),
    ),
    "Q3_K": (
        [32, 64, 8, 4, 2],
        lambda high, q, s, s_high, d: (
            *(_f16(d), 0, (_bits(s, 0, 4, 8) | _bits(s_high, 4, 2, 4)).short() - 32, 0),
            _bits(high, 2, 1, 32) | _bits(q, 0, 2, 32),
        ),
    ),
    "Q4_K": (
        [2, 2, 12, 128],
        lambda d, dmin, s, q: (_f16(d), _f16(dmin), *_six_bit_pairs(s), _bits(q, 0, 4, 32)),
    ),
    "Q5_K": (
        [2, 2, 12, 32, 128],
        lambda d, dmin, s, high, q: (
            *(_f16(d), _f16(dmin), *_six_bit_pairs(s)),
            _five_bits(high, q, (32, 32)),
        ),
    ),
    "Q6_K": (
        [128, 64, 16, 2],
        lambda q, high, s, d: (
            *(_f16(d), 0, s.view(torch.int8), 0),
            _bits(q, 0, 4, 64) | _bits(high, 4, 2, 32),
        ),
    ),
}
