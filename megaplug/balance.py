"""Counts each expert's tokens, and evens the counts out by a loss or by the selection biases.

Hooks on the routers note their choices while the decoder runs. Recomputation runs the routers again
after that, and is not noted. A pass joins the step's count when its backward pass arrives, which an
evaluation's never does.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from megaplug import ranks
from megaplug.models.positions import real_positions, tokens_of
from megaplug.models.routers import Router, add_selection_biases
from megaplug.models.routing import balance_loss, count_loads, shares
from megaplug.models.structure import find_blocks, named_arguments

Loads = dict[str, Tensor]  # a router's name -> (experts,) tokens


@dataclass
class _Pass:
    real: Tensor  # (n,)
    open: bool = True
    logits: dict[str, Tensor] = field(default_factory=dict)
    loads: Loads = field(default_factory=dict)


class Balancer:
    def __init__(self, model: Any, routers: list[Router], bias_rate: float) -> None:
        self.routers, self.bias_rate = routers, bias_rate
        self.last_step: Loads = {}
        self._this_step: Loads = {}
        self._measured: Loads | None = None
        self._pass: _Pass | None = None

        if bias_rate:
            add_selection_biases(model, routers)
        decoder, _ = find_blocks(model)
        decoder.register_forward_pre_hook(self._open_pass, with_kwargs=True)
        decoder.register_forward_hook(self._close_pass)
        for router in routers:
            router.module.register_forward_hook(functools.partial(self._note, router))
            if (bias := router.bias) is not None:
                bias.requires_grad_(False)
                if bias_rate:  # in bf16 a step of 0.001 is lost on any bias above 0.25
                    bias.data = bias.data.float()

    def per_router_loss(self) -> Tensor:
        """The latest pass's mean over all routers, of their real choices. Even loads score 1."""
        if (current := self._pass) is None:
            return torch.zeros(())
        losses = []
        for router in self.routers:
            probabilities = shares(router.rule.scores(current.logits[router.name]))
            loss = balance_loss(current.loads[router.name], probabilities, current.real)
            losses.append(loss / router.rule.top_k)
        return torch.stack(losses).mean()

    @torch.no_grad()
    def end_step(self) -> dict[str, float]:
        """Sums the step's loads over the ranks, moves the biases, and describes the loads."""
        self.last_step = self._over_ranks(self._this_step)
        self._this_step, self._pass = {}, None
        for router in self.routers:
            bias, loads = router.bias, self.last_step[router.name]
            if not self.bias_rate or bias is None or not router.module.weight.requires_grad:
                continue
            # The sign of (mean load - load), in whole numbers.
            move = (loads.sum() - loads * len(loads)).sign().to(bias.device) * self.bias_rate
            if isinstance(bias, DTensor):
                move = distribute_tensor(move, bias.device_mesh, bias.placements)
            bias.add_(move)
        return describe(self.last_step)

    @contextmanager
    def measuring(self) -> Iterator[Loads]:
        """Counts the passes inside apart from the step. The loads cover all ranks on leaving."""
        loads: Loads = {}
        self._measured = loads
        try:
            yield loads
        finally:
            self._measured = None
        loads.update(self._over_ranks(loads))

    def _open_pass(self, decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._pass = None
        if torch.is_grad_enabled() or self._measured is not None:
            inputs = named_arguments(decoder.forward, args, kwargs)
            real = real_positions(inputs.get("attention_mask"), tokens_of(inputs))
            self._pass = _Pass(real.flatten())

    def _note(self, router: Router, _: nn.Module, args: Any, output: Any) -> Any:
        logits, weights, chosen = output
        if (current := self._pass) is not None and current.open:
            current.logits[router.name] = logits
            current.loads[router.name] = count_loads(chosen, current.real, router.experts)
        if router.rule.top_k == 1 and router.rule.normalises:
            # A lone renormalised weight is a constant, so the router could never learn. It keeps
            # its value, and takes the gradient of its score's logarithm.
            score = router.rule.scores(logits).gather(1, chosen).clamp(min=1e-20).log()
            weights = weights.detach() * (1 + (score - score.detach())).to(weights.dtype)
        return logits, weights, chosen

    def _close_pass(self, _: nn.Module, args: Any, output: Any) -> None:
        if (current := self._pass) is None:
            return
        current.open, loads = False, current.loads
        if self._measured is not None:
            _add(self._measured, loads)
        elif output[0].requires_grad:
            output[0].register_hook(lambda _: _add(self._this_step, loads))

    def _over_ranks(self, loads: Loads) -> Loads:
        """Every router's loads on the CPU, in one reduction."""
        device = next(iter(loads.values()), self.routers[0].module.weight).device
        mine = [
            loads[router.name].to(device)
            if router.name in loads
            else torch.zeros(router.experts, dtype=torch.int64, device=device)
            for router in self.routers
        ]
        totals = ranks.summed(torch.cat(mine)).cpu().split([len(part) for part in mine])
        return {router.name: total for router, total in zip(self.routers, totals, strict=True)}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_pass": None}  # a live graph cannot be copied


def _add(total: Loads, loads: Loads) -> None:
    total.update({name: part + total.get(name, 0) for name, part in loads.items()})


def describe(loads: Loads) -> dict[str, float]:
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
