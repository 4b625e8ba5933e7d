"""Finds a model's MoE routers, and gives a selection bias to those that have none.

K2-Horizon's routers state their rule. Any other is run on random numbers, and its output is
compared with that of each known rule, so no list of architectures is needed.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from megaplug.base.causal_lm import CausalLM
from megaplug.errors import UnsupportedModelError
from megaplug.models.experts.routing import RoutingRule
from megaplug.models.structure import find_blocks

ADDED_BIAS = "selection_bias"
_DEEPSEEK_BIAS = "e_score_correction_bias"


@dataclass(frozen=True)
class Router:
    """A module that maps (n, hidden) to (n, experts) logits, (n, k) weights and (n, k) numbers."""

    name: str  # that of its branch: 3.mlp, or 3.attention for value experts
    module: Any
    rule: RoutingRule

    @property
    def experts(self) -> int:
        return len(self.module.weight)

    @property
    def bias(self) -> Tensor | None:
        """The bias that takes part in choosing experts, but not in weighing them."""
        if hasattr(self.module, "rule"):
            own: Tensor | None = self.module.bias
            return own
        return getattr(self.module, _DEEPSEEK_BIAS, getattr(self.module, ADDED_BIAS, None))


def find_routers(model: CausalLM) -> list[Router]:
    """The routers that choose the best k under a softmax or a sigmoid, in the order of layers."""
    try:
        _, blocks = find_blocks(model)
    except UnsupportedModelError:
        return []
    return [
        Router(f"{layer}.{'attention' if 'attn' in path else 'mlp'}", module, rule)
        for layer, block in enumerate(blocks)
        for path, module in block.named_modules()
        if (rule := _rule_of(module)) is not None
    ]


def modules_beside_routers(model: CausalLM) -> set[nn.Module]:
    """The blocks' modules that are no part of a router."""
    routing = {part for router in find_routers(model) for part in router.module.modules()}
    return set(find_blocks(model)[1].modules()) - routing


def add_selection_biases(model: CausalLM, routers: list[Router]) -> None:
    """Gives each router without a bias one of zeros, so that the model computes what it did."""
    for router in routers:
        if router.bias is not None:
            continue
        module = router.module
        zeros = torch.zeros(router.experts, dtype=torch.float32, device=module.weight.device)
        bias = nn.Parameter(zeros, requires_grad=False)
        if hasattr(module, "rule"):
            module.bias, model.config.moe_gate_bias = bias, True
        else:
            module.register_parameter(ADDED_BIAS, bias)
            module.register_forward_hook(functools.partial(_apply_bias, router.rule), prepend=True)


def has_added_biases(model: nn.Module) -> bool:
    """Whether the model routes by biases that its own class knows nothing of."""
    return any(hasattr(module, ADDED_BIAS) for module in model.modules())


def _apply_bias(
    rule: RoutingRule, module: nn.Module, _: Any, output: Any
) -> tuple[Tensor, Tensor, Tensor]:
    logits, unbiased_weights, _ = output
    weights, chosen = rule.choose(logits, getattr(module, ADDED_BIAS))
    return logits, weights.to(unbiased_weights.dtype), chosen


def _rule_of(module: Any) -> RoutingRule | None:
    if isinstance(rule := getattr(module, "rule", None), RoutingRule):
        return rule
    if not hasattr(module, "top_k") or (trial := _trial(module)) is None:
        return None
    logits, weights, chosen = trial
    top_k, own_bias = chosen.shape[1], hasattr(module, _DEEPSEEK_BIAS)
    if not own_bias and not torch.equal(chosen.sort().values, logits.topk(top_k)[1].sort().values):
        return None
    # One renormalised weight is 1 under either function, so the likelier is tried first.
    functions = ("sigmoid", "softmax") if own_bias else ("softmax", "sigmoid")
    for function, normalizes in itertools.product(functions, (True, False)):
        unscaled = RoutingRule(top_k, function, normalizes, 1.0)
        ratios = weights / unscaled.weigh(unscaled.scores(logits), chosen)
        if torch.allclose(ratios, ratios.mean(), rtol=1e-4):
            return RoutingRule(top_k, function, normalizes, round(float(ratios.mean()), 5))
    return None


@torch.no_grad()
def _trial(module: nn.Module) -> tuple[Tensor, Tensor, Tensor] | None:
    """What the module returns for random weights, which leaves its own, even meta ones, alone."""
    held = dict([*module.named_parameters(), *module.named_buffers()])
    if "weight" not in held or held["weight"].ndim != 2:
        return None
    experts, width = held["weight"].shape
    on_cpu: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), **on_cpu)
    # So that any other tensor which sways the choice shows, and the router is not taken as plain.
    random_weights = {name: draw(tensor.shape) for name, tensor in held.items()}
    for name in held.keys() & {ADDED_BIAS, _DEEPSEEK_BIAS}:
        random_weights[name].zero_()
    random_weights["weight"] = draw(experts, width) / width**0.5
    try:
        logits, weights, chosen = torch.func.functional_call(
            module, random_weights, (draw(16, width),)
        )
        fits = logits.shape == (16, experts) and weights.shape == chosen.shape
        return (logits, weights, chosen) if fits and chosen.dtype == torch.int64 else None
    except Exception:  # whatever it raises, it is a router of another kind
        return None
