"""Removes a linear layer's inputs in the order of least harm, as Optimal Brain Surgeon does.

Inputs are correlated, so the remaining ones can do much of a removed one's work. With the inverse
of their second moments, both the error that is left and the refitted matrix have a closed form.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Of the median second moment, added to each: a floor, and as much as so many tokens would add.
LEAST_DAMPING, DAMPING_TOKENS = 0.003, 200


class Cut(NamedTuple):
    kept: Tensor  # the units that are left, in their first order
    weight: Tensor  # (outputs, their channels)
    error: float  # the mean squared length of the change in the layer's output


def cuts_of(
    weight: Tensor, moments: Tensor, tokens: int, channels: int, counts: Sequence[int]
) -> Iterator[Cut]:
    """Yields the layer with each of the falling `counts` of units left.

    `moments` is the (inputs, inputs) mean of x x^T, and each unit is so many `channels` in a row.
    """
    weight, damped, error = weight.double(), moments.double().clone(), 0.0
    damping = (LEAST_DAMPING + DAMPING_TOKENS / tokens) * damped.diagonal().median()
    damped.diagonal().add_(damping + 1e-30)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(damped))
    kept = torch.arange(weight.shape[1] // channels, device=weight.device)
    for count in counts:
        if count < len(kept):
            stays = torch.ones_like(kept, dtype=torch.bool)
            stays[_errors(weight, inverse, channels).argsort()[: len(kept) - count]] = False
            kept, left = kept[stays], stays.repeat_interleave(channels)
            rows, gone = inverse[~left], weight[:, ~left]
            own, across = rows[:, ~left], rows[:, left]
            error += float((torch.linalg.solve(own, gone.T) * gone.T).sum())
            shares = torch.linalg.solve(own, across)
            weight = weight[:, left] - gone @ shares
            inverse = inverse[left][:, left].addmm_(across.T, shares, alpha=-1)
        yield Cut(kept, weight.float(), error)


def _errors(weight: Tensor, inverse: Tensor, channels: int) -> Tensor:
    """(units,) the error that removing each one alone would add."""
    units = len(inverse) // channels
    own = inverse.view(units, channels, units, channels).diagonal(0, 0, 2).permute(2, 0, 1)
    columns = weight.T.reshape(units, channels, -1)
    errors: Tensor = (torch.linalg.inv(own) @ columns * columns).sum((1, 2))
    return errors
