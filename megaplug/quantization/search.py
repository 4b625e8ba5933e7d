"""Chooses the scales of a quantized tensor.

The obvious scale puts a group's largest weight on the outermost level. A slightly different one
often fits the other weights far better. So several are tried, each is refined by least squares, and
the one with the smallest error is kept. A weight's error counts by its *importance*, which is the
mean square of the input that it multiplies.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megaplug.quantization.grids import Grid, Scales

# How far the outermost weight is moved from the outermost level, in gaps between levels.
_SHIFTS = (0.0, -0.25, 0.25, -0.5, 0.5, -0.75, 0.75, -1.0, 1.0)
_END_SHIFTS = (-0.6, -0.3, 0.0, 0.3, 0.6)  # the same where each end of a group moves by itself
_TINY = 1e-30
CHUNK_VALUES = {"cpu": 2**18, "cuda": 2**25}  # on a CPU, few enough to stay in its cache


@torch.no_grad()
def search_scales(weight: Tensor, grid: Grid, importance: Tensor | None = None) -> Scales:
    """`weight` is (..., width) in fp32. `importance` is (width,), or None if all count alike."""
    width = weight.shape[-1]
    importance = weight.new_ones(width) if importance is None else importance.to(weight)
    rows = math.ceil(CHUNK_VALUES[weight.device.type] / width)
    chunks = weight.flatten(0, -2).split(rows)
    whole = Scales.joined([fit_scales(chunk, grid, importance) for chunk in chunks])
    return whole.mapped(lambda part: part.view(*weight.shape[:-1], *part.shape[1:]))


def fit_scales(weight: Tensor, grid: Grid, importance: Tensor) -> Scales:
    """The same all at once, with any `importance` that broadcasts to the weight."""
    # An input that the text never used may still matter on other text.
    importance = importance / importance.mean(-1, keepdim=True).clamp(min=_TINY) + 1e-3
    groups, importance = grid.grouped(weight), grid.grouped(importance)
    fit = _fit_with_minimum if grid.has_minimum else _fit_symmetric
    steps, offsets = fit(groups, grid, importance)
    (d, scales), (dmin, minimums) = (_shared(values, grid) for values in (steps, offsets))
    return Scales(d, dmin, scales, minimums)


def _fit_symmetric(groups: Tensor, grid: Grid, importance: Tensor) -> tuple[Tensor, Tensor]:
    """A scale may be negative, so the largest weight can go to the longer end of the grid."""
    low, high = groups.aminmax(dim=-1, keepdim=True)
    largest = high.where(high > -low, low)
    if grid.bits == 8:  # so fine a grid leaves nothing to gain
        return largest.abs() / grid.levels[-1], torch.zeros_like(largest)
    first, last = grid.levels[0], grid.levels[-1]
    if isinstance(grid.levels, range):
        reaches = [first + shift for shift in _SHIFTS]
    else:
        gap = (last - first) / len(grid.levels)
        reaches = [end + shift * gap for end in (first, last) for shift in _SHIFTS[:7]]
    shares, weighted = groups / largest.where(largest != 0, 1), groups * importance

    def trial(reach: Tensor) -> tuple[Tensor, ...]:
        levels = grid.nearest(shares * reach)
        along = _sum(levels * weighted)
        step = along / _sum(levels.square_().mul_(importance)).clamp_(min=_TINY)
        return step * along, step

    (best,) = _best_of(trial, [(reach,) for reach in reaches], groups, torch.zeros_like(largest))
    return best, torch.zeros_like(best)


def _fit_with_minimum(groups: Tensor, grid: Grid, importance: Tensor) -> tuple[Tensor, Tensor]:
    """Returns steps and offsets. A K-quant's offset is subtracted, and cannot be negative."""
    low, high = groups.aminmax(dim=-1, keepdim=True)
    low = low.clamp(max=0)
    shares = (groups - low) / (high - low).clamp(min=_TINY)
    mass, total = _sum(importance), _sum(groups * importance)
    shifts, last = [shift * (1.5 if grid.bits > 4 else 1) for shift in _END_SHIFTS], grid.levels[-1]

    def trial(reach: Tensor, below: Tensor) -> tuple[Tensor, ...]:
        levels = grid.nearest((shares * reach).sub_(below))
        weighted = levels * importance
        level_sum, squares, along = (
            _sum(weighted),
            _sum(weighted * levels),
            _sum(weighted * groups),
        )
        spread = mass * squares - level_sum**2
        offset = (level_sum * along - squares * total) / spread.clamp(min=_TINY)
        offset = offset.where(spread > 1e-5 * mass * squares, 0).clamp_(min=0)
        step = ((along + offset * level_sum) / squares.clamp(min=_TINY)).clamp_(min=0)
        return step * along - offset * total, step, offset

    ends = [(last + below + above, below) for below, above in itertools.product(shifts, repeat=2)]
    best, best_offset = _best_of(trial, ends, groups, (high - low) / last, -low)
    return best, best_offset


def _best_of(
    trial: Callable[..., tuple[Tensor, ...]], tries: list[Any], groups: Tensor, *best: Tensor
) -> tuple[Tensor, ...]:
    """For each group, what the try with the largest gain has found, or `best` if none gains.

    A `trial` returns the gain, which is a constant less the error, and then its findings. It takes
    as many tries at once as there is room for, since small kernels would leave a GPU waiting.
    """
    best_gain = torch.zeros_like(best[0])
    at_once = max(1, CHUNK_VALUES[groups.device.type] // max(1, groups.numel()))
    for some in _as_tensor(tuple(tries), groups.device).split(at_once, dim=1):
        gains, *found = trial(*some.view(*some.shape, *[1] * groups.ndim))
        gain, which = gains.max(0, keepdim=True)
        pairs = zip(found, best, strict=True)
        best = tuple(new.gather(0, which)[0].where(gain[0] > best_gain, old) for new, old in pairs)
        best_gain = gain[0].maximum(best_gain)
    return best


@functools.cache
def _as_tensor(tries: tuple[Any, ...], device: torch.device) -> Tensor:
    return torch.tensor(tries, dtype=torch.float32, device=device).T


def _shared(values: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """A number for each group, as one f16 for the block times a small integer for the group."""
    if grid.scales is None:
        return values.half(), torch.ones_like(values, dtype=torch.int8)
    first, last = grid.scales[0], grid.scales[-1]
    largest = values.gather(-2, values.abs().argmax(-2, keepdim=True))
    unit = (largest / (first or last)).half()
    whole = values / unit.float().where(unit != 0, torch.inf)
    return unit, whole.round_().clamp_(first, last).to(torch.int8)


def _sum(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)
