"""The values that each of llama.cpp's quantized types can hold.

A row of weights is cut into blocks, and a block into groups. Every type here is one formula:

    weight = (d x scale) x level - (dmin x minimum)

`d` and `dmin` are f16 numbers, one each for a block. `scale` and `minimum` are small integers, one
each for a group. Each weight has a code, which picks its level. The simple types have one group in
a block, whose scale is 1, and the symmetric types have no minimum.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Grid:
    name: str
    levels: range | tuple[int, ...]
    group_size: int = 32
    scales: range | None = None  # what a group's scale can be, in a K-quant
    has_minimum: bool = False

    @property
    def block_size(self) -> int:
        return self.group_size if self.scales is None else 256

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    def grouped(self, weight: Tensor) -> Tensor:
        """A view of (..., width) as (..., blocks, groups, group_size)."""
        blocks, groups = weight.shape[-1] // self.block_size, self.block_size // self.group_size
        return weight.view(*weight.shape[:-1], blocks, groups, self.group_size)

    def nearest(self, positions: Tensor) -> Tensor:
        """The level that is nearest to each of these numbers."""
        first, last = self.levels[0], self.levels[-1]
        if (table := self.nearest_by_halves(positions.device)) is None:
            return positions.round().clamp_(first, last)
        halves = positions.clamp(first, last).sub_(first).mul_(2).int()
        return table.index_select(0, halves.flatten()).view(positions.shape)

    def nearest_by_halves(self, device: torch.device) -> Tensor | None:
        """For each half from the lowest level on. It is None where the levels are all integers."""
        return None if isinstance(self.levels, range) else _nearest_by_halves(self.levels, device)

    def codes_of(self, levels: Tensor) -> Tensor:
        if isinstance(self.levels, range):
            return levels.int() - self.levels[0]
        table = torch.tensor(self.levels, dtype=levels.dtype, device=levels.device)
        return torch.bucketize(levels, table, out_int32=True)


@functools.cache
def _nearest_by_halves(levels: tuple[int, ...], device: torch.device) -> Tensor:
    """The nearest level changes only at multiples of 1/2, so a table is exact, and fast."""
    middles = torch.arange(2 * levels[0], 2 * levels[-1] + 1, device=device) / 2 + 0.25
    table = torch.tensor(levels, dtype=torch.float32, device=device)
    return table[(middles[:, None] - table).abs().argmin(1)]


_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
GRIDS = {
    grid.name: grid
    for grid in (
        Grid("Q4_0", range(-8, 8)),
        Grid("IQ4_NL", _NONLINEAR),
        Grid("Q5_0", range(-16, 16)),
        Grid("Q5_1", range(32), has_minimum=True),
        Grid("Q8_0", range(-127, 128)),  # llama.cpp's kernels cannot negate -128
        Grid("Q2_K", range(4), 16, range(16), has_minimum=True),
        Grid("Q3_K", range(-4, 4), 16, range(-32, 32)),
        Grid("Q4_K", range(16), 32, range(64), has_minimum=True),
        Grid("Q5_K", range(32), 32, range(64), has_minimum=True),
        Grid("Q6_K", range(-32, 32), 16, range(-128, 128)),
    )
}


@dataclass(frozen=True)
class Scales:
    """All that a quantized tensor holds beside its codes."""

    d: Tensor  # (..., blocks, 1, 1), f16
    dmin: Tensor
    scales: Tensor  # (..., blocks, groups, 1), int8
    minimums: Tensor

    @property
    def steps(self) -> Tensor:
        """For each group, what one unit of level is worth."""
        return self.d.float() * self.scales

    @property
    def offsets(self) -> Tensor:
        return self.dmin.float() * self.minimums

    def positions(self, grouped: Tensor) -> Tensor:
        """The levels that would give these weights exactly, if every number were a level."""
        steps = self.steps
        return (grouped + self.offsets).div_(steps.where(steps != 0, torch.inf))

    def weights(self, levels: Tensor) -> Tensor:
        """Exactly what llama.cpp reads, as (..., blocks, groups, group_size)."""
        return (self.steps * levels).sub_(self.offsets)

    def stretched(self, factors: Tensor) -> "Scales":
        """With each block's weights multiplied by its factor, as nearly as f16 allows."""
        d, dmin = ((number * factors).half() for number in (self.d, self.dmin))
        return dataclasses.replace(self, d=d, dmin=dmin)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Scales":
        return Scales(*map(change, vars(self).values()))

    @staticmethod
    def joined(pieces: "Sequence[Scales]", dim: int = 0) -> "Scales":
        fields = zip(*(vars(piece).values() for piece in pieces), strict=True)
        return Scales(*(torch.cat(parts, dim) for parts in fields))
