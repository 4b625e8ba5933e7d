"""Our way to run experts, for the models that take one through transformers' interface."""

from typing import Any

from torch import Tensor
from transformers.integrations.moe import ExpertsInterface, grouped_mm_experts_forward

from megaplug.models.experts import grouped_linear, mix

EXPERTS = "megaplug"


def _experts(module: Any, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Any:
    if module.has_bias or not module.has_gate or getattr(module, "has_post_expert_norm", False):
        return grouped_mm_experts_forward(module, tokens, chosen, weights)
    up, down = module.gate_up_proj, module.down_proj
    if module.is_transposed:
        up, down = up.mT, down.mT

    def run(rows: Tensor, ends: Tensor, row_weights: Tensor) -> Tensor:
        inner = module._apply_gate(grouped_linear(rows, up, ends))
        return grouped_linear(inner * row_weights.to(inner.dtype), down, ends)

    return mix(tokens, weights, chosen, len(up), run).to(tokens.dtype)


ExpertsInterface.register(EXPERTS, _experts)
