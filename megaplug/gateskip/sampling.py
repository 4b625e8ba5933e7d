"""Teaches the gates which tokens need a branch, by trying masks at random.

A token is kept with the chance p = sigmoid((logit - threshold) / softness). What a branch is worth
to it is the loss without the branch less the loss with it. One pass gives only the loss's slope at
the mask m that was drawn, but that slope times |m - p| / 2 is right on average wherever the loss is
quadratic in the mask. This is the ZGR estimator (Shekhovtsov, 2023).

Every token would rather keep its branch, so each also pays a price for its FLOPs. The price is set
so that the two forces cancel over the whole model, and only the ranking is learned.

Left at that, easy text would skip far more than hard text. So a document that keeps more than the
budget pays a higher price, and one that keeps less a lower. The gates then learn to rank the tokens
within a document, and the budget holds on other text with no state at inference.
"""

from typing import Any

import torch
from torch import Tensor

from megaplug.base import distributed
from megaplug.config import GateSkipConfig
from megaplug.models.positions import tokens_of
from megaplug.models.structure import cache_in

READ_TOKENS = ("scalar", "vector")  # the kinds of gate that look at the token
LAST_NOISE, LEAST_SOFTNESS = 0.05, 0.25
PRICE_MEMORY = 0.7
STEADY_LENGTH = 512  # a shorter document's share is noisier, and is held to the budget less
_WORD, _DRAWS = 2**32 - 1, 2**20


def samples(config: GateSkipConfig) -> bool:
    return config.mask_gradient == "sampled" and config.mask_in_training and config.kind != "vector"


def freezes(config: GateSkipConfig) -> bool:
    """Whether the gates stop learning once their noise has faded, so that training may skip.

    A gate that is only a bias, and lies on the threshold, would otherwise flip for ever.
    """
    is_scheduled = config.kind == "scalar" and config.noise_steps > 0
    return samples(config) and (is_scheduled or config.kind == "branch")


def frozen_without_noise(weight: Tensor, noise: Tensor) -> Tensor:
    return torch.where(noise > 0, weight, weight.detach())


def noise_strength(config: GateSkipConfig, steps_done: int) -> float:
    """The noise fades once the budget has stopped moving, so training ends on the real masks."""
    past = steps_done - max(0, config.budget_warmup_steps)
    if past >= config.noise_steps:
        return 0.0
    return config.noise * (1.0 if past <= 0 else 1 - (1 - LAST_NOISE) * past / config.noise_steps)


def logistic_noise(inputs: dict[str, Any], branches: int, salt: Tensor | int) -> Tensor:
    """(branches, batch, seq), from a hash of each token and its position. So it is the same
    however a step is split over ranks and micro-batches, and with or without a cache."""
    tokens, positions = tokens_of(inputs), inputs.get("position_ids")
    if positions is None or positions.ndim != 2:
        cached = 0 if (cache := cache_in(inputs)) is None else cache.get_seq_length()
        positions = torch.arange(tokens.shape[1], device=tokens.device) + cached
    ids = tokens if tokens.ndim == 2 else positions.new_zeros(tokens.shape[:2])
    places = torch.arange(branches, device=tokens.device)[:, None, None] + branches * salt
    draws = _mixed(_mixed(_mixed(ids.long()) + positions) + places) % _DRAWS
    return ((draws + 0.5) / _DRAWS).float().logit()


def _mixed(values: Tensor) -> Tensor:
    for _ in range(2):
        values = ((values ^ (values >> 16)) & _WORD) * 0x45D9F3B & _WORD
    return values ^ (values >> 16)


def chance(logits: Tensor, threshold: Tensor, softness: Tensor) -> Tensor:
    return ((logits.detach() - threshold) / softness).sigmoid()


def mask_term(logits: Tensor, mask: Tensor, chances: Tensor, probe: Tensor) -> Tensor:
    """Zeros to add to a branch's scales, which hand the logits their gradient."""
    return (mask.float() - chances).abs() / 2 * (logits - logits.detach() + probe)


def overspending(shares: Tensor, real: Tensor, first: Tensor, budget: Tensor) -> Tensor:
    """(batch, seq), from the tokens' shares kept: how far each one's document is over the
    budget."""
    documents, counted = (first.cumsum(1) - 1).clamp(min=0), real.to(shares.dtype)
    # Sums of whole numbers, which do not depend on the order in which a GPU adds them.
    terms = torch.stack([((shares - budget) * _DRAWS).round() * counted, counted]).long()
    places = documents.expand_as(terms)
    excess, length = torch.zeros_like(terms).scatter_add_(2, places, terms).gather(2, places)
    mean: Tensor = excess / length.clamp(min=STEADY_LENGTH)
    return mean / _DRAWS


class Price:
    """The price of a FLOP, at which the two forces on the logits cancel.

    Its two probes are zeros in the graph. Their gradients are the sums of those forces, so whatever
    scales the loss scales both.
    """

    def __init__(self, device: torch.device) -> None:
        self.probes = torch.zeros(2, device=device, dtype=torch.float32, requires_grad=True)
        self.forces = torch.zeros_like(self.probes)

    def term(
        self, logits: Tensor, chances: Tensor, weights: Tensor, surcharges: Tensor | float = 0.0
    ) -> Tensor:
        """A zero to add to the loss. `weights` are the logits' shares of the FLOPs, and each token
        pays the price times 1 plus its surcharge."""
        worth, mass = self.forces
        price = (-worth / mass.clamp(min=1e-12)).clamp(min=0)
        charges = price * (1 + surcharges) * (logits - logits.detach()) + self.probes[1]
        total: Tensor = (weights * chances * (1 - chances) * charges).sum()
        return total

    def end_step(self) -> None:
        mine = torch.zeros_like(self.forces) if self.probes.grad is None else self.probes.grad
        forces, self.probes.grad = distributed.all_reduce_sum(mine), None
        blended = forces.lerp(self.forces, PRICE_MEMORY)
        self.forces.copy_(torch.where(forces.isfinite().all(), blended, self.forces))
