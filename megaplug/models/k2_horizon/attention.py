"""Grouped-query attention, with optional q/k norm, output gate and routed values (MoVA)."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import eager_attention_forward

from megaplug.models.k2_horizon.configuration import K2HorizonConfig
from megaplug.models.k2_horizon.experts import (
    K2HorizonRouter,
    StackedLinear,
    routed_values,
    unbiased,
)
from megaplug.models.k2_horizon.layers import GroupedRMSNorm, rotate

_GATES = {
    "softplus": lambda z: F.softplus(z, beta=math.log(2)),  # log2(1 + 2^z), which is 1 at 0
    "silu": F.silu,
}


class Attention(nn.Module):
    is_causal = True

    def __init__(self, config: K2HorizonConfig, layer_idx: int) -> None:
        super().__init__()
        # transformers' attention kernels read these three, and is_causal.
        self.config, self.layer_idx = config, layer_idx
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.num_key_value_groups = heads // kv_heads
        self.head_dim = config.head_dim

        hidden, bias = config.hidden_size, config.attention_bias
        width, kv_width = heads * config.head_dim, kv_heads * config.head_dim
        self.q_proj = nn.Linear(hidden, width, bias)
        self.k_proj = nn.Linear(hidden, kv_width, bias)
        self.routes_values = config.mova_num_experts > 0 and layer_idx in config.sparse_layers
        if self.routes_values:
            experts, top_k = config.mova_num_experts, config.mova_num_experts_per_tok
            self.v_router = K2HorizonRouter(config, experts, top_k, normalizes=top_k > 1)
            self.v_experts = StackedLinear(experts, hidden, kv_width)
        else:
            self.v_proj = nn.Linear(hidden, kv_width, bias)
        self.o_proj = nn.Linear(width, hidden, bias)
        if config.query_key_norm:
            self.q_norm = GroupedRMSNorm(width, heads, config.rms_norm_eps)
            self.k_norm = GroupedRMSNorm(kv_width, kv_heads, config.rms_norm_eps)
        if config.attention_gate_func:
            self.gate_proj = unbiased(hidden, width)

    def forward(
        self, hidden: Tensor, angles: tuple[Tensor, Tensor], mask: Any, cache: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """`hidden` is (batch, seq, hidden). Returns the same shape, and eager's probabilities."""
        config = self.config
        queries, keys = self.q_proj(hidden), self.k_proj(hidden)
        if config.query_key_norm:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        queries, keys, values = (
            part.view(*hidden.shape[:2], -1, config.head_dim).transpose(1, 2)
            for part in (queries, keys, self._values(hidden))
        )
        queries, keys = rotate(queries, *angles), rotate(keys, *angles)
        if cache is not None:
            keys, values = cache.update(keys, values, self.layer_idx)

        kernel = ALL_ATTENTION_FUNCTIONS.get_interface(
            config._attn_implementation, eager_attention_forward
        )
        mixed, probabilities = kernel(
            *(self, queries, keys, values, mask),
            dropout=config.attention_dropout if self.training else 0.0,
            scaling=config.head_dim**-0.5,
            sliding_window=config.sliding_window,
            **kwargs,
        )
        mixed = mixed.flatten(2)
        if config.attention_gate_func:
            mixed = mixed * _GATES[config.attention_gate_func](self.gate_proj(hidden))
        return self.o_proj(mixed), probabilities

    def _values(self, hidden: Tensor) -> Any:
        if not self.routes_values:
            return self.v_proj(hidden)
        return routed_values(hidden.flatten(0, 1), self.v_router, self.v_experts)
