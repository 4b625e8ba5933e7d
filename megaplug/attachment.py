"""Applies the techniques to a model. The trainer and a user's own loop both come through here.

The order matters. Gates and the balancer go in first, because the loss reads them. The loss then
wraps the root forward, where FSDP has the head gathered. Sharding comes after that, and the
optimizer last: one built before sharding holds parameters that are no longer the model's.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from megaplug.balance import Balancer
from megaplug.config import ChunkLossPlanConfig, GateSkipConfig, LossArguments
from megaplug.errors import ModelError
from megaplug.gateskip.calibration import calibrate
from megaplug.gateskip.gates import gates_of, install_gates
from megaplug.gateskip.priming import prime
from megaplug.losses.normalisation import StepSize
from megaplug.objective import Objective
from megaplug.teacher import Teacher


class Attachment:
    """What `attach` returns: the gates, and the calls that a training loop makes."""

    def __init__(self, model: Any, objective: Objective) -> None:
        self.gates = objective.gates
        self._steps_done = 0
        self._model = model
        self._objective = objective

    @property
    def steps_done(self) -> int:
        """The place in the schedules of the budget and the noise. Set it when you resume."""
        return self._steps_done

    @steps_done.setter
    def steps_done(self, steps: int) -> None:
        self._steps_done = steps
        if self.gates is not None:
            self.gates.steps_done = steps

    @property
    def expert_loads(self) -> dict[str, Tensor]:
        """Each router's (experts,) tokens in the last step, over all ranks, by its branch."""
        balancer = self._objective.balancer
        return {} if balancer is None else balancer.last_step

    def prime(self, batch: Mapping[str, Tensor]) -> None:
        """Starts the gates' biases from how much each branch matters on a small batch.

        It takes a pass for each branch. Every rank must call it, with the same batch.
        """
        if self.gates is not None and self.gates.config.kind != "vector":
            prime(self._model, self.gates, batch)

    def begin_step(self, micro_batches: Sequence[Mapping[str, Tensor]]) -> None:
        """Announces this rank's micro-batches, so that each one's loss is its share of the step.

        Needed with accumulation or several ranks, and then on every rank. Do not divide the losses.
        """
        self._objective.step = StepSize.count(micro_batches)

    def end_step(self) -> dict[str, float]:
        """Moves the budget, threshold and router biases; returns the step's figures over all ranks.

        Call it once a step on every rank, after the last backward pass.
        """
        return self.queue_end_step()[1]()

    def queue_end_step(
        self, finite: Tensor | None = None
    ) -> tuple[Tensor, Callable[[], dict[str, float]]]:
        """`end_step` without the wait: whether to apply the step, and its figures' reader.

        `finite` says whether the gradients are. If they or the loss are not, only the budget moves.
        """
        self.steps_done += 1
        sound, terms = self._objective.end_step()
        sound = sound if finite is None else sound & finite
        if self.gates is not None:
            self.gates.end_step(self.steps_done, sound)
        budget = 1.0 if self.gates is None else self.gates.budget
        balancer = self._objective.balancer
        balance = dict if balancer is None else balancer.end_step(sound)
        return sound, lambda: {**terms(), "gateskip/budget": budget, **balance()}

    def calibrate(self, batches: Sequence[Mapping[str, Tensor]]) -> float:
        """Sets the threshold so that the budget is kept on these batches; returns the share kept.

        It also finds the thresholds of other budgets, for `megaplug.load`.
        A step's threshold lags the weights by a step, so call this before saving, on every rank.
        """
        return 1.0 if self.gates is None else calibrate(self._model, self.gates, batches)


def attach(
    model: Any,
    *,
    gateskip: GateSkipConfig | None = None,
    chunk_loss: ChunkLossPlanConfig | None = None,
    loss: LossArguments | None = None,
) -> Attachment:
    """Changes a transformers causal language model in place.

    Called with `labels`, the model then returns the total loss: cross-entropy, the gates' penalty
    and the router term. With `chunk_loss` such a call returns no logits. Without `labels` it
    returns logits as before, through the gates.

    Args:
        gateskip: adds gates. A model from `megaplug.load` keeps the ones that it has, and
            without this argument stays at its saved budget.
        chunk_loss: computes the head and cross-entropy in chunks of tokens.
        loss: how the cross-entropy is normalised, and how routers are balanced.
    """
    if isinstance(model.forward, Objective):
        raise ModelError("This model is attached already. Call attach once, with every technique.")
    loss = loss or LossArguments()
    # Made before anything is changed, so that what it refuses leaves the model as it was.
    objective = Objective(model, loss, chunk_loss)
    if gateskip is not None and gateskip.enabled:
        teacher = Teacher(model, gateskip.distill_weight) if gateskip.distill_weight else None
        install_gates(model, gateskip)
        objective.teacher = teacher
    objective.gates = gates_of(model)
    if objective.routers:
        objective.balancer = Balancer(model, objective.routers, loss.router_bias_update_rate)
    model.forward = objective
    return Attachment(model, objective)
