"""Counts what the gates did, and finds the threshold that meets a budget.

The threshold is a quantile of all gate logits, each weighted by the FLOPs that skipping saves. It
is read off a histogram of integer counts, which adds up exactly however a batch is split over
ranks.
"""

import math

import torch
from torch import Tensor

from megaplug.base import distributed

LOGIT_RANGE = 32
BINS_PER_LOGIT = 1024
BINS = 2 * LOGIT_RANGE * BINS_PER_LOGIT


class GateStatistics:
    """Sums over the real tokens of some forward passes."""

    def __init__(self, costs: Tensor, savings: Tensor, per_branch: bool = False) -> None:
        """(branches,) integers in one unit: the skippable FLOPs, and those less the stand-ins'.

        With `per_branch`, each branch has a threshold of its own.
        """
        self.costs, self.savings = costs, savings
        self.histogram = costs.new_zeros(len(costs) if per_branch else 1, BINS)
        # For each branch: tokens seen, tokens kept, and the sum of the scales applied.
        self.sums = costs.new_zeros((3, len(costs)), dtype=torch.float64)

    @torch.no_grad()
    def add(
        self, logits: Tensor, gates: Tensor, kept: Tensor, real: Tensor, forced: Tensor
    ) -> None:
        """The first three are (branches, batch, seq); `real` and `forced` are (batch, seq)."""
        bins = (logits.nan_to_num() * BINS_PER_LOGIT).floor() + BINS // 2
        bins = bins.clamp(0, BINS - 1).long().masked_fill(forced, BINS - 1)
        lines, weights = len(self.histogram), self.savings[:, None, None] * real
        self.histogram.scatter_add_(1, bins.reshape(lines, -1), weights.reshape(lines, -1))
        kept = kept & real
        terms = torch.stack([real.expand_as(kept).float(), kept.float(), gates * kept])
        self.sums += terms.sum((2, 3), dtype=torch.float64)

    def all_reduce(self) -> None:
        self.histogram = distributed.all_reduce_sum(self.histogram)
        self.sums = distributed.all_reduce_sum(self.sums)

    def threshold(self, budget: Tensor | float, fallback: Tensor) -> Tensor:
        """The logit at and above which `budget` of the counted compute lies."""
        below = (self.histogram.cumsum(1) - self.histogram).double()
        total = self.histogram.sum(1)
        skipped = (1 - budget) * (self.costs.sum().double() / self.savings.sum())
        edge = (below - skipped * total.double()[:, None]).abs().argmin(1)
        threshold = torch.where(edge > 0, (edge - BINS // 2) / BINS_PER_LOGIT, -math.inf)
        threshold = torch.where(total > 0, threshold, fallback).view(fallback.shape)
        return threshold.masked_fill(
            total.new_ones((), dtype=torch.bool) & (budget >= 1), -math.inf
        )

    def kept_by_branch(self) -> Tensor:
        return torch.where(self.sums[0] > 0, self.sums[1] / self.sums[0], 1.0)

    def scale_by_branch(self) -> Tensor:
        """The mean factor on each branch's output, a skipped token counting as zero."""
        return torch.where(self.sums[0] > 0, self.sums[2] / self.sums[0], 1.0)

    def kept_share(self) -> Tensor:
        """The share of skippable FLOPs that was kept, with those of the stand-ins that ran."""
        return 1 - ((1 - self.kept_by_branch()) * self.savings).sum() / self.costs.sum()

    def kept(self) -> float:
        return float(self.kept_share())
