"""Ridge regression on activations that arrive a batch at a time."""

from typing import Any

import torch
from torch import Tensor


class Regression:
    """Fits `outputs = inputs @ weight.T + bias`. It keeps sums, and none of the tokens."""

    def __init__(self) -> None:
        self.count = 0
        self._origin: Any = None  # the first batch's mean. Sums about zero would lose digits.
        self._sums: list[Any] = [0, 0, 0, 0]

    def add(self, inputs: Tensor, outputs: Tensor) -> None:
        """(tokens, features) and (tokens, targets), in fp32."""
        if self._origin is None:
            self._origin = inputs.mean(0)
        moved = inputs - self._origin
        terms = moved.sum(0), outputs.sum(0), moved.T @ moved, moved.T @ outputs
        self._sums = [total + term for total, term in zip(self._sums, terms, strict=True)]
        self.count += len(inputs)

    @property
    def mean_input(self) -> Tensor:
        mean: Tensor = self._origin + self._sums[0] / self.count
        return mean

    @property
    def covariance(self) -> Tensor:
        """(features, features)"""
        mean = self._sums[0] / self.count
        covariance: Tensor = self._sums[2] / self.count - mean.outer(mean)
        return covariance

    def solve(self, ridge: float) -> tuple[Tensor, Tensor]:
        """The weight and the bias. `ridge` pulls the weight to zero, as so many tokens would."""
        inputs, outputs, _, products = (total / self.count for total in self._sums)
        matrix = self.covariance.double()
        matrix.diagonal().add_(ridge / self.count * matrix.diagonal().mean() + 1e-30)
        weight = torch.linalg.solve(matrix, (products - inputs.outer(outputs)).double()).T.float()
        return weight, outputs - weight @ self.mean_input
