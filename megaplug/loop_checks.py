"""Warns of the mistakes in a user's own loop that would leave its metrics looking normal."""

import logging

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from megaplug.gateskip.gates import Gates
from megaplug.gateskip.sampling import READ_TOKENS

log = logging.getLogger(__name__)

STILL_STEPS = 8  # a rate may warm up from 0, and a gradient scaler drops its first few steps


class LoopChecks:
    """`gates` are those that are meant to learn. Each warning is given once."""

    def __init__(self, gates: Gates | None) -> None:
        self._gates = gates if gates is not None and gates.config.kind in READ_TOKENS else None
        self._first: Tensor | None = None
        self._steps = 0
        self._warned_of_targets = False
        self.has_steps = False  # our trainer's do not come through here

    def end_step(self, targets: int) -> None:
        self.has_steps = True
        if not targets:
            self._warn_of_targets()
        elif self._gates is not None and self._steps < STILL_STEPS:
            self._steps += 1
            self._watch(self._gates.weight.detach())

    def _warn_of_targets(self) -> None:
        if not self._warned_of_targets:
            self._warned_of_targets = True
            log.warning(
                "A step had no targets, so it teaches the gates no skipping and has no metrics. "
                "Call the model with labels and train on the loss that it returns, not on one "
                "from its logits."
            )

    def _watch(self, weight: Tensor) -> None:
        weight = weight.to_local() if isinstance(weight, DTensor) else weight
        if self._first is None:
            self._first = weight.to("cpu", copy=True)
        elif (
            self._steps == STILL_STEPS and weight.numel() and torch.equal(weight.cpu(), self._first)
        ):
            log.warning(
                "The gates have not changed in %d steps. The order is: get_peft_model, attach, "
                "fully_shard, and then the optimizer and its parameter_groups().",
                STILL_STEPS,
            )
