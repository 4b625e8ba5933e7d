"""The handle that `attach` returns. It passes a training loop's calls on to the techniques."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor

from megaplug.attachment.loop_checks import LoopChecks
from megaplug.attachment.objective import TOKENS, Objective
from megaplug.base.callback import Metrics
from megaplug.base.causal_lm import CausalLM
from megaplug.base.metrics import DeviceMetrics, pending
from megaplug.config import OptimConfig
from megaplug.energy.own_loop import OwnLoopMonitor
from megaplug.errors import CheckpointError
from megaplug.gateskip.calibration import calibrate
from megaplug.gateskip.priming import prime
from megaplug.gateskip.technique import BUDGET, SPARSITY_LOSS, GateSkip
from megaplug.losses.normalisation import StepSize
from megaplug.models.technique import Scalars, Technique
from megaplug.moe.balance import LoadBalancing

log = logging.getLogger(__name__)

Batches = Sequence[Mapping[str, Tensor]] | Mapping[str, Tensor]  # several, or one
Kind = TypeVar("Kind", bound=Technique)

_WITHOUT_GATES = {SPARSITY_LOSS: 0.0, BUDGET: 1.0}  # so that a sweep's runs all have these metrics


class Handle:
    """docs/python.md lists the public members. The others are for our trainer."""

    def __init__(
        self,
        model: CausalLM,
        techniques: Sequence[Technique],
        objective: Objective,
        monitor: OwnLoopMonitor | None,
    ) -> None:
        self.model, self.techniques, self.objective = model, techniques, objective
        gateskip = self.find(GateSkip)
        self.gates = gateskip.gates if gateskip else None
        self._steps_done, self._monitor = 0, monitor
        self._is_own_loop = False  # our trainer ends its steps with `end_step_async`
        self._checks = LoopChecks(
            model,
            self.gates if gateskip and gateskip.is_learning else None,
            needs_loss=any(t.changes_loss for t in techniques) or bool(objective.options.z_loss),
            needs_end_step=any(t.needs_end_step for t in techniques),
        )
        objective.on_pass = self._checks.on_pass

    def find(self, kind: type[Kind]) -> Kind | None:
        return next((one for one in self.techniques if isinstance(one, kind)), None)

    @property
    def frozen_models(self) -> list[CausalLM]:
        return [model for technique in self.techniques for model in technique.frozen_models()]

    @property
    def steps_done(self) -> int:
        """The place in the schedules, such as the budget's. Set it when you resume."""
        return self._steps_done

    @steps_done.setter
    def steps_done(self, steps: int) -> None:
        self._steps_done = steps
        for technique in self.techniques:
            technique.set_steps_done(steps)

    def parameter_groups(
        self,
        gate_lr: float = OptimConfig.gate_lr,
        gate_bias_lr_factor: float = OptimConfig.gate_bias_lr_factor,
        stand_in_lr: float = OptimConfig.stand_in_lr,
    ) -> list[dict[str, Any]]:
        """The groups of our own trainer, for your optimizer. Call it after sharding."""
        optim = OptimConfig(
            gate_lr=gate_lr, gate_bias_lr_factor=gate_bias_lr_factor, stand_in_lr=stand_in_lr
        )
        return self.parameter_groups_for(optim)

    def parameter_groups_for(self, optim: OptimConfig) -> list[dict[str, Any]]:
        """Matrices, which take the optimizer's decay; norms and biases; then each technique's."""
        self._checks.require_trainable_gates()
        special = [group for one in self.techniques for group in one.parameter_groups(optim)]
        taken = {id(p) for group in special for p in group["params"]}
        rest = [p for p in self.model.parameters() if p.requires_grad and id(p) not in taken]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in rest if p.ndim > 1]},
            {"params": [p for p in rest if p.ndim <= 1], "weight_decay": 0.0},
            *special,
        ]
        return [group for group in groups if group["params"]]

    def schedule(self) -> dict[str, float]:
        """The techniques' numbers for the coming step, such as the budget and the noise."""
        return {
            f"{type(technique).__name__}.{name}": value
            for technique in self.techniques
            for name, value in technique.schedule().items()
        }

    def begin_step(self, micro_batches: Batches, scalars: Scalars | None = None) -> None:
        """Announces this rank's micro-batches, so that each one's loss is its share of the step.

        Needed with gradient accumulation or several ranks, and then on every rank. Do not divide
        the losses. Our trainer also passes the `schedule`, as tensors on the device.
        """
        self.objective.step = StepSize.count(_listed(micro_batches))
        if scalars is not None:
            for technique in self.techniques:
                owner = type(technique).__name__
                technique.set_scalars({n: scalars[f"{owner}.{n}"] for n in technique.schedule()})

    def end_step(self) -> Metrics:
        """Moves the budget, threshold and router biases; returns the step's metrics over all ranks.

        Call it once a step on every rank, after the optimizer's. The throttler may pause here.
        """
        _, parts = self.end_step_async()
        metrics, self._is_own_loop = pending(parts)(), True
        if self._monitor is not None:
            tokens = int(metrics[TOKENS])
            metrics |= self._monitor.end_step(self.steps_done, tokens, self.model.device)
        return metrics

    def end_step_async(
        self, finite_gradients: Tensor | None = None
    ) -> tuple[Tensor, list[DeviceMetrics]]:
        """Ends the step without waiting, and returns whether to apply it, and its metrics.

        If the loss or the gradients are not finite, only the schedules move on.
        """
        self._checks.on_step_end()
        is_finite, losses = self.objective.end_step()
        is_finite = is_finite if finite_gradients is None else is_finite & finite_gradients
        parts = [losses, *(technique.end_step(is_finite) for technique in self.techniques)]
        for technique in self.techniques:
            technique.set_scalars(None)
        self.count_step()
        if self.gates is None:
            parts.append(DeviceMetrics({}, lambda _: _WITHOUT_GATES))
        return is_finite, parts

    def count_step(self) -> None:
        """The host's part of ending a step, which is all that a replayed step still needs."""
        for technique in self.techniques:
            technique.count_step()
        self.steps_done += 1

    def state_dict(self) -> dict[str, Any]:
        """As JSON, what a checkpoint needs beside the model's own state dict."""
        states = {t.state_key: t.state_dict() for t in self.techniques if t.state_key}
        return {"steps_done": self.steps_done, GateSkip.state_key: None, **states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        stateful = {one.state_key: one for one in self.techniques if one.state_key}
        if missing := next((key for key in stateful if state.get(key) is None), None):
            raise CheckpointError(
                f"This checkpoint was saved without {missing}, so a run with {missing} cannot "
                "resume from it. Load its weights, and start a new run."
            )
        if self.gates is None and state.get(GateSkip.state_key) is not None:
            raise CheckpointError(
                "This checkpoint was saved with gates, and its weights need them. Attach with "
                "the gateskip settings of its run."
            )
        self.steps_done = state["steps_done"]
        for key, technique in stateful.items():
            technique.load_state_dict(state[key])

    def close(self) -> Metrics:
        """Stops the throttler, and returns its summary. Exiting stops it too."""
        return {} if self._monitor is None else self._monitor.close()

    # The rest belong to single techniques, and are here because users call them.

    @property
    def expert_loads(self) -> dict[str, Tensor]:
        """Each router's (experts,) tokens in the last step, over all ranks, by its branch."""
        balancing = self.find(LoadBalancing)
        return balancing.last_step if balancing else {}

    def prime(self, batch: Mapping[str, Tensor]) -> None:
        """Fits any stand-ins to a batch, and starts the gates from how much each branch matters.

        It takes a pass for each branch. Every rank must call it, with the same batch.
        """
        if self.gates is not None and self.gates.config.kind != "vector":
            prime(self.model, self.gates, batch)

    def calibrate(self, batches: Batches) -> float:
        """Sets the threshold so that the budget is kept on these batches; returns the share kept.

        It also finds the thresholds of other budgets, for `megaplug.load`.
        A step's threshold lags the weights by a step, so call this before saving, on every rank.
        """
        if (gates := self.gates) is None:
            return 1.0
        if self._is_own_loop and (shortfall := gates.config.shortfall(self.steps_done)):
            log.warning("%s", shortfall)
        return calibrate(self.model, gates, _listed(batches))


def _listed(batches: Batches) -> Sequence[Mapping[str, Tensor]]:
    return [batches] if isinstance(batches, Mapping) else batches
