"""Stops a user's own loop at the mistakes that would leave its metrics looking normal.

An optimizer cannot be found from its model, so PyTorch's hook on all optimizers reports their
steps. Only the first step is judged, and after it the hook has nothing to do.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from megaplug.errors import TrainingError
from megaplug.gateskip.gates import Gates

ORDER = "The order is: get_peft_model, attach, fully_shard or DDP, and then the optimizer."

_watching: "weakref.WeakSet[LoopChecks]" = weakref.WeakSet()


class LoopChecks:
    """`gates` are those that are meant to learn.

    `needs_loss` says that the model's loss has terms which its logits do not give, and
    `needs_end_step` that something moves only in the handle's `end_step`.
    """

    def __init__(
        self, model: nn.Module, gates: Gates | None, *, needs_loss: bool, needs_end_step: bool
    ) -> None:
        self._model, self._gates = model, gates
        self._needs_loss, self._needs_end_step = needs_loss, needs_end_step
        # By id, since references would keep the weights that sharding replaces.
        self._given = set(map(id, model.parameters()))
        self._optimized: set[int] = set()
        self._learning: set[int] = set()
        self._has_run = self._loss_was_used = self._has_stepped = self._has_ended = False
        self._open = gates is not None or needs_loss or needs_end_step
        if self._open:
            _listen_to_optimizers()
            _watching.add(self)

    def require_trainable_gates(self) -> None:
        if self._gates is not None and not any(p.requires_grad for p in self._gates.parameters()):
            raise TrainingError(
                f"The gates are frozen, as get_peft_model leaves them, and cannot learn. {ORDER}"
            )

    def on_pass(self, loss: Tensor | None) -> None:
        """After each forward pass with gradients. `loss` is None if it had no labels."""
        if not self._open:
            return
        if loss is not None and loss.requires_grad:  # a frozen model may be run for inference
            self.require_trainable_gates()
        if self._has_stepped:
            self._judge_first_step()
        self._has_run = True
        if loss is not None and torch.compiler.is_compiling():  # a hook would break the graph
            self._loss_was_used = True
        elif loss is not None and loss.requires_grad:
            loss.register_hook(self._on_loss_gradient)

    def on_step_end(self) -> None:
        self._has_ended = True
        if self._open and self._has_stepped:
            self._judge_first_step()

    def on_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Before any optimizer's step, that of another model too."""
        if not (self._open and self._has_run):  # loading an optimizer's state takes an empty step
            return
        held = {id(p) for group in optimizer.param_groups for p in group["params"]}
        if held.isdisjoint(self._given) and held.isdisjoint(map(id, self._model.parameters())):
            return
        if self._needs_loss and not self._loss_was_used:
            raise TrainingError(
                "This step did not train on the model's own loss, which alone has the "
                "distillation, z-loss or router loss that attach adds. Call the model with labels, "
                "and call backward on the loss that it returns. With TRL, leave those three out."
            )
        self.require_trainable_gates()
        if self._gates is not None:  # read here, since in a pass FSDP shows gathered copies
            self._learning = {id(p) for p in self._gates.parameters() if p.requires_grad}
        self._optimized |= held
        self._has_stepped = True

    def _on_loss_gradient(self, gradient: Tensor | None) -> None:
        self._loss_was_used |= gradient is not None

    def _judge_first_step(self) -> None:
        """Not in the optimizer's own step, because a second optimizer may have the gates."""
        if self._learning - self._optimized:
            raise TrainingError(
                "The optimizer lacks the gates, so they cannot learn. It was made before attach "
                f"or before sharding: make it from handle.parameter_groups(). {ORDER}"
            )
        if self._needs_end_step and not self._has_ended:
            raise TrainingError(
                "The optimizer has stepped, but handle.end_step() was not called, so the budget, "
                "the threshold and the router biases never move. Call it after each step."
            )
        self._open = False
        _watching.discard(self)


@functools.cache
def _listen_to_optimizers() -> None:
    register_optimizer_step_pre_hook(_tell_of_step)


def _tell_of_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for checks in list(_watching):
        checks.on_optimizer_step(optimizer)
