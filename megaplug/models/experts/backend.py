"""Runs experts as our grouped matmuls, for models that use transformers' experts interface."""

from typing import Any

from torch import Tensor
from transformers.integrations.moe import (
    ExpertsInterface,
    _default_apply_gate,
    grouped_mm_experts_forward,
)

from megaplug.models.experts import fused
from megaplug.models.experts.grouped import grouped_linear, mix

EXPERTS = "megaplug"


def runs(module: Any) -> bool:
    """Whether these are stacked, gated experts with no bias and no norm of their own."""
    plain = getattr(module, "has_gate", False) and not module.has_bias
    return plain and not getattr(module, "has_post_expert_norm", False)


def run_experts(module: Any, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Any:
    if not runs(module):
        return grouped_mm_experts_forward(module, tokens, chosen, weights)
    up, down = module.gate_up_proj, module.down_proj
    if module.is_transposed:
        up, down = up.mT, down.mT
    elif _is_swiglu(module) and fused.applies(tokens, chosen, down):
        return fused.swiglu_experts(tokens, weights, chosen, down, up)

    def run(rows: Tensor, ends: Tensor, row_weights: Tensor) -> Tensor:
        inner = module._apply_gate(grouped_linear(rows, up, ends))
        return grouped_linear(inner * row_weights.to(inner.dtype), down, ends)

    return mix(tokens, weights, chosen, len(up), run).to(tokens.dtype)


def _is_swiglu(module: Any) -> bool:
    return type(module)._apply_gate is _default_apply_gate and fused.is_silu(module.act_fn)


ExpertsInterface.register(EXPERTS, run_experts)
