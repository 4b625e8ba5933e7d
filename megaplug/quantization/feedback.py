"""Rounds matrices so that their errors cancel where the loss would feel them.

The columns are rounded one at a time, and each one's error is made up for by those that are left,
as in GPTQ. The rows are rounded a band at a time in the same way, as in YAQA. What matters most
goes first, since it has the most weights left to make up for it.

A column's step is tiny, so every function takes a stack of matrices of one shape.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from megaplug.kernels.support import has_kernels
from megaplug.quantization.curvature import Curvature
from megaplug.quantization.grids import Grid, Scales
from megaplug.quantization.search import fit_scales

BANDS = 8
BAND_GROWTH = 1.7  # the first bands are the narrowest, since their rows matter most
DAMPING = {"inputs": 0.05, "outputs": 0.15}  # in typical diagonal entries, with plenty of text
OWN_DAMPING = 0.002  # in each diagonal entry itself, which keeps fp32 enough beside outliers


@dataclass(frozen=True)
class _Side:
    """How errors are passed on among the columns, or among the rows."""

    order: Tensor  # (stack, size)
    feedback: Tensor  # (stack, size, size) in that order, upper triangular with a diagonal of ones
    costs: Tensor  # (stack, size), of an error once the rest has made up for it


@torch.no_grad()
def round_with_feedback(weights: Tensor, grid: Grid, curvature: Curvature) -> tuple[Scales, Tensor]:
    """`weights` are (stack, rows, width). Also returns the positions that round to their levels."""
    columns = _side(curvature.inputs, DAMPING["inputs"], curvature.tokens, grid.block_size)
    weights = _taken(weights, columns.order, 2)
    if curvature.outputs is None:
        scales = _round_bands(weights, grid, columns, None)
    else:
        rows = _side(curvature.outputs, DAMPING["outputs"], curvature.tokens, 1)
        weights, row_places = _taken(weights, rows.order, 1), rows.order.argsort()
        scales = _round_bands(weights, grid, columns, rows.feedback)
        scales = scales.mapped(lambda part: _taken(part, row_places, 1))
        weights = _taken(weights, row_places, 1)
    column_places = columns.order.argsort()
    block_places = column_places[:, :: grid.block_size] // grid.block_size
    scales = scales.mapped(lambda part: _taken(part, block_places, 2))
    return scales, grid.grouped(_taken(weights, column_places, 2))


def _round_bands(weights: Tensor, grid: Grid, columns: _Side, feedback: Tensor | None) -> Scales:
    """Turns the weights into their positions, in place. `feedback` is that among the rows."""
    edges = {round(weights.shape[1] * (band / BANDS) ** BAND_GROWTH) for band in range(BANDS + 1)}
    bands = []
    for start, end in itertools.pairwise(sorted(edges)):
        band = weights[:, start:end]
        scales, positions, rounded = _round_band(band, grid, columns)
        if feedback is not None:
            own, later = feedback[:, start:end, start:end], feedback[:, start:end, end:]
            errors = torch.linalg.solve_triangular(
                own.mT, band - rounded, upper=False, unitriangular=True
            )
            weights[:, end:].baddbmm_(later.mT, errors, alpha=-1)
        band.copy_(positions)
        bands.append(scales)
    return Scales.joined(bands, 1)


def _round_band(band: Tensor, grid: Grid, columns: _Side) -> tuple[Scales, Tensor, Tensor]:
    """Returns the scales, positions and rounded weights, with the blocks in the columns' order.

    A block's scales are searched when its turn comes, for the weights as they are by then.
    """
    left = band.mT.clone(memory_format=torch.contiguous_format)  # (stack, width, rows)
    positions, rounded, blocks = torch.empty_like(left), torch.empty_like(left), []
    for start in range(0, left.shape[1], grid.block_size):
        end = start + grid.block_size
        block, feedback = left[:, start:end], columns.feedback[:, start:end]
        natural = columns.order[:, start:end].argsort()
        costs = _taken(columns.costs[:, start:end], natural, 1)[:, None]
        blocks.append(scales := fit_scales(_taken(block.mT, natural, 2), grid, costs))

        groups = natural.argsort() // grid.group_size
        steps, offsets = (
            _taken(values.flatten(2).mT, groups, 1) for values in (scales.steps, scales.offsets)
        )
        block += offsets
        _round_columns(block, positions[:, start:end], steps, feedback[..., start:end], grid)
        left[:, end:].baddbmm_(feedback[..., end:].mT, block, alpha=-1)
        rounded[:, start:end] = grid.nearest(positions[:, start:end]) * steps - offsets
    return Scales.joined(blocks, 2), positions.mT, rounded.mT


def _round_columns(
    block: Tensor, positions: Tensor, steps: Tensor, feedback: Tensor, grid: Grid
) -> None:
    """Fills in the `positions` of a (stack, columns, rows) block, and turns it into its errors."""
    if has_kernels(block):
        from megaplug.kernels import column_rounding_triton

        levels = (grid.levels[0], grid.levels[-1]), grid.nearest_by_halves(block.device)
        column_rounding_triton.launch(block, positions, steps, feedback, *levels)
        return
    divisors = steps.where(steps != 0, torch.inf)
    for at in range(grid.block_size):
        column, position = block[:, at], positions[:, at]
        torch.div(column, divisors[:, at], out=position)
        column.addcmul_(grid.nearest(position), steps[:, at], value=-1)
        block[:, at + 1 :].addcmul_(feedback[:, at, at + 1 :, None], column[:, None], value=-1)


def _side(moments: Tensor, damping: float, tokens: int, block_size: int) -> _Side:
    """The order keeps each block together. The less text there was, the less it is trusted."""
    size, diagonals = moments.shape[-1], moments.diagonal(dim1=1, dim2=2)
    blocks = diagonals.unflatten(1, (-1, block_size))
    firsts = blocks.amax(2).argsort(descending=True, stable=True)
    within = _taken(blocks.argsort(descending=True, stable=True), firsts, 1)
    order = (block_size * firsts[..., None] + within).flatten(1)

    feedback, identity = torch.empty_like(moments), torch.eye(size, device=moments.device)
    for moment, backwards, into in zip(moments, order.flip(1), feedback, strict=True):
        used = moment.diagonal()[moment.diagonal() > 0]  # an expert may have had no token at all
        moment = moment[backwards][:, backwards] / (used.median() if len(used) else 1)
        moment.diagonal().mul_(1 + OWN_DAMPING).add_(damping + size / max(tokens, 1))
        factor = torch.linalg.cholesky(moment).flip(0, 1)  # the inverse's own factor inverts this
        into.copy_(torch.linalg.solve_triangular(factor, identity, upper=True))
    scale = feedback.diagonal(dim1=1, dim2=2).clone()
    return _Side(order, feedback.div_(scale[..., None]), scale**-2)


def _taken(stack: Tensor, places: Tensor, dim: int) -> Tensor:
    """For each tensor of the stack, its own `places` along `dim`."""
    shape = [1] * stack.ndim
    shape[0], shape[dim] = places.shape
    sizes = [*stack.shape[:dim], places.shape[1], *stack.shape[dim + 1 :]]
    return stack.gather(dim, places.view(shape).expand(sizes))
