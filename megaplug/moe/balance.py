"""Load balancing for a mixture of experts, as a technique.

Left alone, a router sends ever more tokens to the experts that are already good. There are two
remedies, and they combine. An auxiliary loss penalises uneven loads: it is the model's own, or ours
for each router. Or a selection bias on each expert is lowered after a step in which the expert was
overloaded, and raised otherwise, which adds nothing to the loss (as in DeepSeek-V3).
"""

import logging
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from megaplug.base.callback import Metrics
from megaplug.base.causal_lm import CausalLM
from megaplug.base.metrics import DeviceMetrics
from megaplug.config import LossArguments
from megaplug.errors import TrainingError, UnsupportedModelError
from megaplug.models.experts.routers import Router, add_selection_biases, find_routers
from megaplug.models.technique import ForwardResult, LossTerm, Technique
from megaplug.moe.loads import LoadCounter, Loads, load_metrics

log = logging.getLogger(__name__)

AUX_LOSS = "router/aux_loss"


class LoadBalancing(Technique):
    """A model may have an auxiliary loss of its own and yet no routers that we can recognise.

    It then gets that loss, but no `counter`.
    """

    needs_master_weights = False

    def __init__(self, model: CausalLM, config: LossArguments) -> None:
        self._model, self.routers = model, find_routers(model)
        self._coefficient = _aux_loss_coefficient(model, self.routers, config)
        self._per_router = config.router_aux_loss_type == "per_router"
        self._bias_rate = config.router_bias_update_rate if self.routers else 0.0
        self.loss_names = (AUX_LOSS,) if self._coefficient else ()
        self.changes_loss, self.needs_end_step = bool(self._coefficient), bool(self._bias_rate)
        self.counter: LoadCounter | None = None
        self._last_step: Tensor | None = None

    @property
    def applies(self) -> bool:
        return bool(self.routers or self._coefficient)

    @property
    def last_step(self) -> Loads:
        if self.counter is None or self._last_step is None:
            return {}
        return self.counter.by_router(self._last_step.cpu())

    def install(self) -> None:
        if self._bias_rate:
            add_selection_biases(self._model, self.routers)
        for router in self.routers:
            if (bias := router.bias) is not None:
                bias.requires_grad_(False)
                if self._bias_rate:  # in bf16 a step of 0.001 is lost on any bias above 0.25
                    bias.data = bias.data.float()
        if self.routers:
            self.counter = LoadCounter(self._model, self.routers)

    def prepare(self, device: torch.device, dtype: torch.dtype, compile: bool) -> None:
        if compile and self.counter is not None:
            self.counter.supply_router_logits(self._model)

    def unsharded_parameters(self) -> list[nn.Parameter]:
        """FSDP would cast the selection biases with their block, and change the experts chosen."""
        return [r.bias for r in self.routers if isinstance(r.bias, nn.Parameter)]

    def forward_context(self, inputs: dict[str, Any]) -> AbstractContextManager[Any]:
        if self._coefficient and not self._per_router:
            inputs["output_router_logits"] = True
        return nullcontext()

    def loss_terms(self, result: ForwardResult) -> Iterable[LossTerm]:
        if self._coefficient and result.has_tokens():  # transformers' is NaN for padding alone
            yield LossTerm(AUX_LOSS, self._aux_loss(result.output), self._coefficient, False)

    def end_step(self, is_finite: Tensor) -> DeviceMetrics:
        if (counter := self.counter) is None:
            return DeviceMetrics({})
        self._last_step = totals = counter.end_step()
        if self._bias_rate:
            for router, loads in zip(self.routers, counter.by_router(totals).values(), strict=True):
                self._move_bias(router, loads, is_finite)

        def read(values: dict[str, Any]) -> Metrics:
            return load_metrics(counter.by_router(torch.tensor(values["loads"], dtype=torch.int64)))

        return DeviceMetrics({"loads": totals}, read)

    @torch.no_grad()
    def _move_bias(self, router: Router, loads: Tensor, is_finite: Tensor) -> None:
        if (bias := router.bias) is None or not router.module.weight.requires_grad:
            return
        # The sign of (mean load - load), in whole numbers.
        move = (loads.sum() - loads * len(loads)).sign().to(bias.device) * self._bias_rate
        move = move * is_finite.to(bias.device)
        if isinstance(bias, DTensor):
            move = distribute_tensor(move, bias.device_mesh, bias.placements)
        bias.add_(move)

    def _aux_loss(self, output: Any) -> Tensor:
        loss = getattr(output, "aux_loss", None)
        if self._per_router and self.counter is not None:
            loss = self.counter.per_router_loss()
        if not isinstance(loss, Tensor):
            raise TrainingError(
                "This model returns no router balance loss. "
                "Set model.loss_cfg.router_aux_loss_coef=0."
            )
        cut_off = torch.is_grad_enabled() and not loss.requires_grad
        if cut_off and any(router.module.weight.requires_grad for router in self.routers):
            raise TrainingError(
                "Reentrant gradient checkpointing cuts the routers off from their balance loss. "
                "Pass gradient_checkpointing_kwargs={'use_reentrant': False}."
            )
        return loss.float()


def _aux_loss_coefficient(model: CausalLM, routers: list[Router], loss: LossArguments) -> float:
    """The auxiliary loss's weight. Options that the model's routers cannot meet are refused."""
    coefficient, per_router = loss.router_aux_loss_coef, loss.router_aux_loss_type == "per_router"
    config, rate = model.config, loss.router_bias_update_rate
    # A dense K2-Horizon has the keys of a sparse one.
    has_formula = hasattr(config, "output_router_logits") and getattr(config, "sparse_layers", True)
    if not routers and not has_formula:
        if not (coefficient or rate):
            return 0.0
        key = "router_aux_loss_coef" if coefficient else "router_bias_update_rate"
        if any("expert" in name for name, _ in model.named_parameters()):
            raise UnsupportedModelError(
                f"The experts of {config.model_type} cannot be balanced: it has no balance loss of "
                f"its own, and its routers are of an unknown kind. Set model.loss_cfg.{key}=0."
            )
        log.warning("%s has no effect: this model has no routers.", key)  # nothing is unbalanced
        return 0.0
    if not routers and (per_router or rate):
        raise UnsupportedModelError(
            f"The routers of {config.model_type} do not choose the best k under a softmax or a "
            "sigmoid. Set model.loss_cfg.router_aux_loss_type=model and "
            "model.loss_cfg.router_bias_update_rate=0."
        )
    if coefficient and not has_formula and not per_router:
        raise UnsupportedModelError(
            f"{config.model_type} has no balance loss of its own for router_aux_loss_coef to "
            "weigh. Set model.loss_cfg.router_aux_loss_type=per_router to give it one, or "
            "model.loss_cfg.router_aux_loss_coef=0."
        )
    if loss.loss_type == "raw" and not coefficient and has_formula and config.output_router_logits:
        return float(getattr(config, "router_aux_loss_coef", 0.0))  # part of the model's own loss
    return coefficient
