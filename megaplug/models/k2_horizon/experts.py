"""Routers and stacked experts.

A token goes to k experts. Its k copies are sorted by expert, so that each expert's rows lie
together and one grouped matmul serves them all. No shape depends on the choices, so the host never
waits for the device.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from megaplug.models.k2_horizon.configuration import K2HorizonConfig
from megaplug.models.routing import Rule

ALIGNMENT_BYTES = 16  # what grouped_mm asks of every row


class Router(nn.Module):
    def __init__(self, config: K2HorizonConfig, experts: int, top_k: int, normalises: bool) -> None:
        super().__init__()
        self.rule = Rule(top_k, config.router_score_func, normalises, config.router_scale)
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
        device = rows.device.type
        autocast = torch.is_autocast_enabled(device)  # which passes grouped_mm by
        weight = self.weight.to(torch.get_autocast_dtype(device)) if autocast else self.weight
        _, outputs, inputs = weight.shape
        step = ALIGNMENT_BYTES // weight.element_size()
        if inputs % step or outputs % step:
            rows = F.pad(rows, (0, -inputs % step))
            weight = F.pad(weight, (0, -inputs % step, 0, -outputs % step))
        return F.grouped_mm(rows.to(weight.dtype), weight.mT, offs=ends)[:, :outputs]


def mix(tokens: Tensor, router: Router, experts: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """(n, hidden) -> (n, width): the weighted sum of each token's experts."""
    logits, weights, chosen = router(tokens)
    in_order, order = chosen.flatten().sort(stable=True)
    numbers = torch.arange(logits.shape[1], device=tokens.device)
    ends = torch.searchsorted(in_order, numbers, right=True, out_int32=True)
    # Copying and then permuting keeps atomic additions, whose order varies, out of the backward.
    copies = tokens[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1)
    outputs = experts(copies.index_select(0, order), ends)
    outputs = torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, chosen.shape)
    weighted: Tensor = outputs * weights.to(outputs.dtype)[..., None]
    return weighted.sum(1, dtype=weighted.dtype)  # autocast would widen it


class FeedForward(nn.Module):
    def __init__(
        self, config: K2HorizonConfig, width: int, linear: Callable[[int, int], nn.Module]
    ) -> None:
        super().__init__()
        self.gate_proj = linear(config.hidden_size, width)
        self.up_proj = linear(config.hidden_size, width)
        self.down_proj = linear(width, config.hidden_size)
        self.activation = ACT2FN[config.hidden_act]

    def forward(self, hidden: Tensor, *ends: Tensor) -> Tensor:
        """Stacked experts also take their rows' `ends`."""
        inner = self.activation(self.gate_proj(hidden, *ends)) * self.up_proj(hidden, *ends)
        output: Tensor = self.down_proj(inner, *ends)
        return output


def unbiased(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class SparseFeedForward(nn.Module):
    def __init__(self, config: K2HorizonConfig) -> None:
        super().__init__()
        count, width = config.num_experts, config.moe_intermediate_size
        self.gate = Router(config, count, config.num_experts_per_tok, config.norm_topk_prob)
        self.experts = FeedForward(config, width, lambda *sizes: StackedLinear(count, *sizes))
        self.shared_experts = None
        if config.num_shared_experts > 0:
            self.shared_experts = FeedForward(config, width * config.num_shared_experts, unbiased)

    def forward(self, hidden: Tensor) -> Tensor:
        routed = mix(hidden.flatten(0, -2), self.gate, self.experts).view(hidden.shape)
        return routed if self.shared_experts is None else routed + self.shared_experts(hidden)
