"""The state of one forward pass that masks: its gates' inputs, and the logits that they gave."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megaplug.errors import TrainingError
from megaplug.gateskip.hooks import GateInputs, VectorGateHook, kept
from megaplug.gateskip.sampling import LEAST_SOFTNESS, Price, chance, logistic_noise, overspending
from megaplug.gateskip.stand_ins import by_branch
from megaplug.gateskip.statistics import GateStatistics


@dataclass
class ForwardState:
    threshold: Tensor  # (branches,)
    real: Tensor  # (batch, seq)
    forced: Tensor
    needs_gradient: bool
    noise: Tensor | None = None  # (branches, batch, seq)
    sampled: tuple[Tensor, Price] | None = None  # the softness too
    gathering: Sequence[bool] = ()  # for each branch, whether it gets only the tokens that it keeps
    # (branches, batch, seq), once the decoder has run
    logits: Any = None
    squares: Any = None

    def sample(self, inputs: dict[str, Any], noise: Tensor, salt: Tensor, price: Price) -> None:
        """Has the masks drawn at random, with so much `noise`, and the gates learn from them."""
        self.noise = logistic_noise(inputs, len(self.threshold), salt.long()) * noise
        self.sampled = noise.clamp(min=LEAST_SOFTNESS).to(self.threshold.dtype), price

    def gate_inputs(self, weight: Tensor, bias: Tensor, *stacked: Tensor) -> Iterator[GateInputs]:
        """`stacked` are the weights of any stand-ins."""
        noises = [None] * len(bias) if self.noise is None else self.noise.unbind()
        stand_ins = by_branch(stacked) if stacked else [None] * len(bias)
        sampled = self.sampled and (self.sampled[0], self.sampled[1].probes[0])
        columns = (
            weight,
            bias,
            self.threshold,
            stand_ins,
            noises,
            self.gathering or [False] * len(bias),
        )
        for own, its_bias, threshold, stand_in, noise, gathers in zip(*columns, strict=True):
            yield GateInputs(
                own, its_bias, threshold, self.forced, stand_in, noise, sampled, gathers
            )

    def collect(self, gate_hooks: Sequence[Any]) -> None:
        self.logits = torch.stack([gate_hook.logit for gate_hook in gate_hooks])
        if isinstance(gate_hooks[0], VectorGateHook):
            self.squares = torch.stack([gate_hook.square for gate_hook in gate_hooks])

    def add_to(self, stats: GateStatistics) -> None:
        scores, masks = self.scores_and_masks()
        stats.add(scores, self.logits.detach().sigmoid(), masks, self.real, self.forced)

    def scores_and_masks(self) -> tuple[Tensor, Tensor]:
        scores = self.logits.detach() if self.noise is None else self.logits.detach() + self.noise
        return scores, kept(scores, self.threshold[:, None, None], self.forced)

    def mean_squares(self) -> Tensor:
        """(branches,) the mean squared gate over the real tokens."""
        squares: Tensor = self.logits.sigmoid().square() if self.squares is None else self.squares
        if self.needs_gradient and not squares.requires_grad:
            raise TrainingError(
                "Reentrant gradient checkpointing cuts the gates off from their penalty. Pass "
                "gradient_checkpointing_kwargs={'use_reentrant': False}."
            )
        return (squares * self.real).sum((1, 2)) / self.real.sum().clamp(min=1)

    def kept_by_token(self, saved: Tensor) -> Tensor:
        """(batch, seq), from the (branches,) shares of the FLOPs that skipping saves."""
        return 1 - (~self.scores_and_masks()[1] * saved[:, None, None]).sum(0)

    def price_term(self, saved: Tensor, budget: Tensor, steadiness: float) -> Tensor | None:
        if self.sampled is None:
            return None
        softness, price = self.sampled
        tokens = (self.real & ~self.forced) / self.real.sum().clamp(min=1)
        chances = chance(self.logits, self.threshold[:, None, None], softness)
        surcharges = steadiness and steadiness * overspending(
            self.kept_by_token(saved), self.real, self.forced, budget
        )
        return price.term(self.logits, chances, saved[:, None, None] * tokens, surcharges)
