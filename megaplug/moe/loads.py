"""Counts how many tokens each expert is given: its load.

Hooks on the routers record their choices while the decoder runs. Activation checkpointing runs the
routers again after that, which is not recorded. A forward pass joins the step's count when its
backward pass arrives, so an evaluation never does.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from megaplug.base import distributed
from megaplug.base.causal_lm import CausalLM
from megaplug.errors import TrainingError
from megaplug.models.experts.routers import Router
from megaplug.models.experts.routing import balance_loss, count_loads, shares
from megaplug.models.positions import real_positions, tokens_of
from megaplug.models.structure import find_blocks, named_arguments

Loads = dict[str, Tensor]  # a router's name -> (experts,) tokens


@dataclass
class _ForwardState:
    real: Tensor  # (n,)
    wants_logits: bool = False
    logits: dict[str, Tensor] = field(default_factory=dict)
    loads: Loads = field(default_factory=dict)


class _RouterHook:
    """The hook on one router. It knows nothing of its layer, so compiled blocks can share code."""

    def __init__(self, router: Router) -> None:
        self.rule, self.open = router.rule, False
        held = [*router.module.named_parameters(), *router.module.named_buffers()]
        exact = (name for name, t in held if t.dtype == torch.float32 and t is router.bias)
        self.fp32_bias = next(exact, None)  # its name in the router
        self.seen: tuple[Tensor, Tensor] | None = None

    def record(self, module: nn.Module, args: Any, output: Any) -> Any:
        logits, weights, chosen = output
        watched = self.fp32_bias is not None and logits.requires_grad
        if watched and getattr(module, str(self.fp32_bias)).element_size() < 4:
            raise TrainingError(
                "The routers' selection biases were cast to half precision after attach, which "
                "changes the experts that are chosen. Pass them to fully_shard as ignored_params, "
                "and call model.to(dtype) before attach."
            )
        # A compiled block must be the same code when it is recomputed, which stops short of this.
        if torch.compiler.is_compiling() or self.open:
            self.seen = logits, chosen
        if self.rule.top_k == 1 and self.rule.normalizes:
            # A lone renormalised weight is a constant, so the router could never learn. It keeps
            # its value, and takes the gradient of its score's logarithm.
            score = self.rule.scores(logits).gather(1, chosen).clamp(min=1e-20).log()
            weights = weights.detach() * (1 + (score - score.detach())).to(weights.dtype)
        return logits, weights, chosen

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "seen": None}


class LoadCounter:
    def __init__(self, model: CausalLM, routers: list[Router]) -> None:
        self.routers = routers
        self._this_step: Loads = {}
        self._measured: Loads | None = None
        self._pass: _ForwardState | None = None
        self._supplies_logits = False

        decoder, _ = find_blocks(model)
        decoder.register_forward_pre_hook(self._open_pass, with_kwargs=True)
        decoder.register_forward_hook(self._close_pass)
        self._hooks = [_RouterHook(router) for router in routers]
        for router, hook in zip(routers, self._hooks, strict=True):
            router.module.register_forward_hook(hook.record)

    def supply_router_logits(self, model: CausalLM) -> None:
        """Gives the model's own balance loss the logits noted here. The hooks with which
        transformers would collect them break a compiled block's graph."""
        recorder = (getattr(model, "_can_record_outputs", None) or {}).get("router_logits")
        self._supplies_logits = getattr(recorder, "index", None) == 0

    def per_router_loss(self) -> Tensor:
        """The latest pass's balance loss, as a mean over all routers. Even loads score 1."""
        if (current := self._pass) is None:
            return torch.zeros(())
        losses = []
        for router in self.routers:
            probabilities = shares(router.rule.scores(current.logits[router.name]))
            loss = balance_loss(current.loads[router.name], probabilities, current.real)
            losses.append(loss / router.rule.top_k)
        return torch.stack(losses).mean()

    def end_step(self) -> Tensor:
        """Returns the step's loads over all ranks, router after router, and starts a new count."""
        totals = self._over_ranks(self._this_step)
        self._this_step, self._pass = {}, None
        return totals

    @contextmanager
    def measuring(self) -> Iterator[Loads]:
        """Counts the passes inside apart from the step. The loads cover all ranks on leaving."""
        loads: Loads = {}
        self._measured = loads
        try:
            yield loads
        finally:
            self._measured = None
        loads.update(self.by_router(self._over_ranks(loads).cpu()))

    def _open_pass(self, decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._pass = None
        wants_logits = self._supplies_logits and bool(kwargs.get("output_router_logits"))
        if torch.is_grad_enabled() or self._measured is not None or wants_logits:
            inputs = named_arguments(decoder.forward, args, kwargs)
            real = real_positions(inputs.get("attention_mask"), tokens_of(inputs))
            self._pass = _ForwardState(real.flatten(), wants_logits)
        for hook in self._hooks:
            hook.open, hook.seen = self._pass is not None, None
        return (args, kwargs | {"output_router_logits": False}) if self._supplies_logits else None

    def _close_pass(self, _: nn.Module, args: Any, output: Any) -> None:
        if (current := self._pass) is None:
            return
        loads = current.loads
        for router, hook in zip(self.routers, self._hooks, strict=True):
            if hook.seen is not None:
                current.logits[router.name], chosen = hook.seen
                loads[router.name] = count_loads(chosen, current.real, router.experts)
            hook.open, hook.seen = False, None
        if current.wants_logits:
            noted = current.logits.items()
            output.router_logits = tuple(logits for name, logits in noted if name.endswith(".mlp"))
        if self._measured is not None:
            _add(self._measured, loads)
        elif output[0].requires_grad:
            output[0].register_hook(lambda _: _add(self._this_step, loads))

    def _over_ranks(self, loads: Loads) -> Tensor:
        """Every router's loads in a line, in one reduction."""
        device = next(iter(loads.values()), self.routers[0].module.weight).device
        mine = [
            loads[router.name].to(device)
            if router.name in loads
            else torch.zeros(router.experts, dtype=torch.int64, device=device)
            for router in self.routers
        ]
        return distributed.all_reduce_sum(torch.cat(mine))

    def by_router(self, totals: Tensor) -> Loads:
        parts = totals.split([router.experts for router in self.routers])
        return {router.name: part for router, part in zip(self.routers, parts, strict=True)}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_pass": None}  # a live graph cannot be copied


def _add(total: Loads, loads: Loads) -> None:
    total.update({name: part + total.get(name, 0) for name, part in loads.items()})


def load_metrics(loads: Loads) -> dict[str, float]:
    """Each router's busiest expert over its mean, and its experts without a token."""
    counts = {name: part.tolist() for name, part in loads.items() if part.any()}
    if not counts:
        return {}
    imbalance = {name: max(part) * len(part) / sum(part) for name, part in counts.items()}
    dead = {name: part.count(0) for name, part in counts.items()}
    return {
        "router/imbalance": max(imbalance.values()),
        "router/dead_experts": sum(dead.values()),
        **{f"router/imbalance/{name}": round(value, 6) for name, value in imbalance.items()},
        **{f"router/dead_experts/{name}": value for name, value in dead.items()},
    }
