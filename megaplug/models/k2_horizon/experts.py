"""Routers and stacked experts."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from megaplug.models.experts import fused
from megaplug.models.experts.grouped import grouped_linear, mix
from megaplug.models.experts.routing import RoutingRule
from megaplug.models.k2_horizon.configuration import K2HorizonConfig


class K2HorizonRouter(nn.Module):
    def __init__(self, config: K2HorizonConfig, experts: int, top_k: int, normalizes: bool) -> None:
        super().__init__()
        self.rule = RoutingRule(top_k, config.router_score_func, normalizes, config.router_scale)
        self.weight = nn.Parameter(torch.empty(experts, config.hidden_size))
        self.bias = None
        if config.moe_gate_bias:  # it only chooses, so it never has a gradient
            self.bias = nn.Parameter(torch.empty(experts, dtype=torch.float32), requires_grad=False)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(n, hidden) -> (n, experts) logits, and the (n, k) weights and numbers of the chosen."""
        with torch.autocast(tokens.device.type, enabled=False):
            logits = F.linear(tokens.float(), self.weight.float())
        return logits, *self.rule.choose(logits, self.bias)


class StackedLinear(nn.Module):
    """One matrix for each expert."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs))

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        """`rows` are sorted by expert, and expert i's stop before row `ends[i]`."""
        return grouped_linear(rows, self.weight, ends)


def routed_values(tokens: Tensor, router: K2HorizonRouter, experts: StackedLinear) -> Tensor:
    """(n, hidden) -> (n, width): the weighted sum of each token's value experts."""
    _, weights, chosen = router(tokens)

    def finish(values: Tensor, row_weights: Tensor) -> Tensor:
        return F.silu(values) * row_weights.to(values.dtype)

    def run(rows: Tensor, ends: Tensor, row_weights: Tensor) -> Tensor:
        return finish(experts(rows, ends), row_weights)

    if fused.applies(tokens, chosen, experts.weight):
        return fused.linear_experts(tokens, weights, chosen, experts.weight, finish)
    return mix(tokens, weights, chosen, len(experts.weight), run)


class FeedForward(nn.Module):
    def __init__(
        self, config: K2HorizonConfig, width: int, linear: Callable[[int, int], nn.Module]
    ) -> None:
        super().__init__()
        self.gate_proj = linear(config.hidden_size, width)
        self.up_proj = linear(config.hidden_size, width)
        self.down_proj = linear(width, config.hidden_size)
        self.activation = ACT2FN[config.hidden_act]

    def forward(self, hidden: Tensor, ends: Tensor | None = None, weights: Any = None) -> Tensor:
        """Stacked experts also take their rows' `ends`, and weigh the narrow inner rows."""
        groups = () if ends is None else (ends,)
        inner = self.activation(self.gate_proj(hidden, *groups)) * self.up_proj(hidden, *groups)
        if weights is not None:
            inner = inner * weights.to(inner.dtype)
        output: Tensor = self.down_proj(inner, *groups)
        return output


def unbiased(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class SparseFeedForward(nn.Module):
    def __init__(self, config: K2HorizonConfig) -> None:
        super().__init__()
        count, width = config.num_experts, config.moe_intermediate_size
        self.gate = K2HorizonRouter(
            config, count, config.num_experts_per_tok, config.norm_topk_prob
        )
        self.experts = FeedForward(config, width, lambda *sizes: StackedLinear(count, *sizes))
        self.shared_experts = None
        if config.num_shared_experts > 0:
            self.shared_experts = FeedForward(config, width * config.num_shared_experts, unbiased)

    def forward(self, hidden: Tensor) -> Tensor:
        routed = self._routed(hidden.flatten(0, -2)).view(hidden.shape)
        return routed if self.shared_experts is None else routed + self.shared_experts(hidden)

    def _routed(self, tokens: Tensor) -> Tensor:
        (_, weights, chosen), experts = self.gate(tokens), self.experts
        layers: list[Any] = [experts.down_proj, experts.gate_proj, experts.up_proj]
        stacks = [layer.weight for layer in layers]
        if fused.is_silu(experts.activation) and fused.applies(tokens, chosen, stacks[0]):
            return fused.swiglu_experts(tokens, weights, chosen, *stacks)
        return mix(tokens, weights, chosen, len(stacks[0]), experts)
