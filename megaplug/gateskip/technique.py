"""GateSkip as a technique: the gates' loss terms, their schedule, their groups and their state."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from megaplug.base.callback import Metrics
from megaplug.base.causal_lm import CausalLM
from megaplug.base.metrics import DeviceMetrics
from megaplug.config import GateSkipConfig, OptimConfig
from megaplug.errors import ConfigError
from megaplug.gateskip.gates import Gates, gates_of, install_gates
from megaplug.gateskip.reference import Reference
from megaplug.gateskip.sampling import freezes, noise_strength
from megaplug.models.technique import ForwardResult, LossTerm, Scalars, Technique

log = logging.getLogger(__name__)

SPARSITY_LOSS, BUDGET = "gateskip/sparsity_loss", "gateskip/budget"


class GateSkip(Technique):
    """With a `config` the gates learn. Without one, the model's own gates stay at their budget."""

    loss_names = (SPARSITY_LOSS,)
    state_key = "gates"
    needs_master_weights = False

    def __init__(self, model: CausalLM, config: GateSkipConfig | None) -> None:
        self._model, self._config = model, config
        self._gates = gates_of(model)
        self.is_new, self.is_learning = self._gates is None, config is not None
        if config is not None and config.stand_in_share and self.is_new:
            _check_stand_ins(config)
        if config is not None and config.skip_in_training and not freezes(config):
            raise ConfigError(
                "gateskip.skip_in_training cannot be true: it begins once the gates are frozen, "
                "which needs sampled masks and gateskip.noise_steps. Allowed: null or false."
            )
        if config is not None:
            self.rides_on_outputs = True
            self.needs_end_step = config.mask_in_training or config.shortfall(0) is not None

    @property
    def gates(self) -> Gates:
        assert self._gates is not None, "new gates exist once they are installed"
        return self._gates

    def install(self) -> None:
        if self._config is None:
            return
        start: list[Tensor] = []
        if (given := self._gates) is not None:
            stacked = given.stand_ins.stacked if given.stand_ins else ()
            start = [given.threshold, given.weight, given.bias, *stacked]
        reference = Reference(self._model, start)
        self._gates = install_gates(self._model, self._config)
        if self._config.freeze_model and self._gates.stand_ins is not None:
            for name, weight in self._model.named_parameters():
                weight.requires_grad_(weight.requires_grad and "lora_" in name)
        # Gates that came with the model may have been frozen with it, and their stand-ins rounded.
        self._gates.requires_grad_(True).float()
        self._gates.reference = reference

    def prepare(self, device: torch.device, dtype: torch.dtype, compile: bool) -> None:
        self.gates.reference = None  # our trainer has no use for that copy

    def fsdp_units(self) -> list[nn.Module]:
        return [self.gates]

    def parameter_groups(self, optim: OptimConfig) -> list[dict[str, Any]]:
        gates = self.gates
        groups = [
            ([gates.weight], optim.gate_lr),
            ([gates.bias], optim.gate_lr * optim.gate_bias_lr_factor),
            (list(gates.stand_ins.parameters()) if gates.stand_ins else [], optim.stand_in_lr),
        ]
        return [{"params": some, "lr": lr, "weight_decay": 0.0} for some, lr in groups]

    def set_steps_done(self, steps: int) -> None:
        self.gates.steps_done = steps

    def schedule(self) -> dict[str, float]:
        return self.gates.schedule()

    def set_scalars(self, scalars: Scalars | None) -> None:
        self.gates.step_scalars = scalars

    def waits_for_device(self, tokens: int) -> bool:
        return any(self.gates.gathering(tokens))

    def forward_context(self, inputs: dict[str, Any]) -> AbstractContextManager[Any]:
        return self.gates.masking()  # the penalty needs every token's gates

    def loss_terms(self, result: ForwardResult) -> Iterable[LossTerm]:
        yield LossTerm(SPARSITY_LOSS, self.gates.sparsity_loss(), self.gates.config.sparsity_lambda)
        if (price := self.gates.price_term()) is not None:
            yield LossTerm(None, price)

    def end_step(self, is_finite: Tensor) -> DeviceMetrics:
        gates = self.gates
        stats = gates.end_step(is_finite)
        tensors = {
            BUDGET: gates.scalar("next_budget"),
            "gateskip/kept": stats.kept_share(),
            "gateskip/threshold": gates.threshold.sigmoid().mean(),  # as a gate value, 0 to 1
            "by_branch": stats.kept_by_branch(),
        }

        def read(values: dict[str, Any]) -> Metrics:
            by_branch = zip(gates.names, values.pop("by_branch"), strict=True)
            return {
                **values,
                "gateskip/sparsity": 1 - values["gateskip/kept"],
                **{f"gateskip/sparsity/{name}": round(1 - share, 6) for name, share in by_branch},
            }

        return DeviceMetrics(tensors, read)

    def count_step(self) -> None:
        config, done = self.gates.config, self.gates.steps_done
        self.gates.budget, self.gates.thresholds = self.schedule()["next_budget"], {}
        if (
            freezes(config)
            and noise_strength(config, done)
            and not noise_strength(config, done + 1)
        ):
            log.info("The gates are frozen, so training now skips for real where that is faster.")

    def state_dict(self) -> dict[str, Any]:
        return self.gates.progress()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.gates.resume(state)


def _check_stand_ins(config: GateSkipConfig) -> None:
    if config.kind == "vector" or not config.mask_in_training:
        raise ConfigError(
            f"gateskip.stand_in_share cannot be {config.stand_in_share}: stand-ins need "
            "gateskip.mask_in_training=true, and gates of another kind than vector. Allowed: 0."
        )
    if (lowest := min(config.budget_start, config.budget_end)) <= config.stand_in_share:
        raise ConfigError(
            f"gateskip.stand_in_share cannot be {config.stand_in_share}: the stand-ins alone may "
            f"then spend a budget of {lowest}. Allowed: less than the budget."
        )
