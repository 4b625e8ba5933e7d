"""Causal attention that keeps the documents of a packed batch apart.

Queries are (tokens, heads, size), and keys and values (tokens, fewer heads, size). Document i has
the tokens from `bounds[i]` to before `bounds[i + 1]`.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from megaplug.kernels import operators

HEAD_LIMIT, HEAD_STEP = 256, 8
TUNED_SIZES = (64, 128)
_GQA = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
_varlen: Any = varlen_attn  # its keywords vary by release


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, scale: float
) -> Tensor:
    """On a GPU, in bf16. PyTorch has FlashAttention-2, which lacks Hopper's faster matmuls."""
    if query.shape[2] in TUNED_SIZES and _is_hopper(query.device):
        return with_kernels(query, key, value, bounds, scale)
    spans = bounds, bounds, longest, longest
    mixed: Tensor = _varlen(query, key, value, *spans, scale=scale, window_size=(-1, 0), **_GQA)
    return mixed


def with_kernels(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float) -> Tensor:
    tokens = torch.arange(query.shape[0], device=bounds.device, dtype=bounds.dtype)
    following = torch.searchsorted(bounds, tokens, right=True)
    starts, ends = bounds[following - 1], bounds[following]
    mixed: Tensor = _Attention.apply(query, key, value, starts, ends, scale)
    return mixed


@torch.compiler.assume_constant_result
def _is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] == 9


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        starts: Tensor,
        ends: Tensor,
        scale: float,
    ) -> Any:
        out, sums = torch.ops.megaplug.packed_attention(query, key, value, starts, scale)
        ctx.save_for_backward(query, key, value, out, sums, starts, ends)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        arguments = gradient, *ctx.saved_tensors, ctx.scale
        return *torch.ops.megaplug.packed_attention_backward(*arguments), None, None, None


operators.define(
    "packed_attention(Tensor query, Tensor key, Tensor value, Tensor starts, float scale) "
    "-> (Tensor, Tensor)",
    operators.launching("packed_attention_triton", "launch_forward"),
    lambda query, *_: (
        query.new_empty(query.shape),
        query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32),
    ),
)
operators.define(
    "packed_attention_backward(Tensor gradient, Tensor query, Tensor key, Tensor value, "
    "Tensor out, Tensor sums, Tensor starts, Tensor ends, float scale) -> (Tensor, Tensor, Tensor)",
    operators.launching("packed_attention_triton", "launch_backward"),
    lambda _, *parts: tuple(part.new_empty(part.shape) for part in parts[:3]),
)
