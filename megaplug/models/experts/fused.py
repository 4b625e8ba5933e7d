"""Runs stacked experts on the fused kernels. They compute what `grouped.mix` does, in less traffic.

No token is copied out to its experts, and no expert's output is kept for the backward pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from megaplug.kernels import experts as kernels
from megaplug.kernels.support import is_supported_in_graph
from megaplug.models.experts.grouped import sort_by_expert

LEAST_ROWS = 16  # for each expert, on average. With fewer, as in decoding, a tile is mostly empty.
SIZE_STEP = 16  # or the kernels' loads would not be aligned


def applies(tokens: Tensor, chosen: Tensor, weight: Tensor) -> bool:
    """`weight` is any of the experts' stacks.

    The kernels pass by a module's hooks. Only an export's models load by those, and they are fp32.
    """
    count, *sizes = weight.shape
    is_aligned = not any(size % SIZE_STEP for size in sizes)
    has_rows = chosen.numel() >= LEAST_ROWS * count
    is_bf16 = tokens.dtype == weight.dtype == torch.bfloat16
    return is_bf16 and is_supported_in_graph(tokens.device) and is_aligned and has_rows


def is_silu(activation: Any) -> bool:
    return isinstance(activation, nn.SiLU | SiLUActivation)


def swiglu_experts(
    tokens: Tensor,
    weights: Tensor,
    chosen: Tensor,
    down: Tensor,
    gate: Tensor,
    up: Tensor | None = None,
) -> Tensor:
    """The weighted sum of each token's MLPs. Without `up`, it is the second half of `gate`."""
    routes = sort_by_expert(chosen, len(down))
    row_weights = routes.by_row(weights).float()[:, 0]
    where = routes.sources, routes.slots, routes.ends
    mixed: Tensor = _SwiGLU.apply(tokens, row_weights, *where, down, gate, up)
    return mixed


def linear_experts(
    tokens: Tensor,
    weights: Tensor,
    chosen: Tensor,
    weight: Tensor,
    finish: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """As `mix`. `finish` gets the rows times their experts' `weight`, and the rows' weights."""
    routes = sort_by_expert(chosen, len(weight))
    rows = _Linear.apply(tokens, routes.sources, routes.slots, routes.ends, weight)
    return routes.added_back(finish(rows, routes.by_row(weights)))


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tokens: Tensor,
        row_weights: Tensor,
        sources: Tensor,
        slots: Tensor,
        ends: Tensor,
        down: Tensor,
        gate: Tensor,
        up: Tensor | None,  # PyTorch 2.11's compiler misplaces the arguments before a *rest
    ) -> Tensor:
        ups = [gate] if up is None else [gate, up]
        table = kernels.tile_table(ends, len(sources))
        halves, inner = kernels.swiglu(tokens, ups, row_weights, sources, table)
        where = sources, slots, ends, table
        ctx.save_for_backward(tokens, row_weights, halves, inner, *where, down, *ups)
        return kernels.added(kernels.product(inner, [down], None, table), slots)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tokens, row_weights, halves, inner, sources, slots, ends, table, down, *ups = (
            ctx.saved_tensors
        )
        for_halves, for_row_weights = kernels.swiglu_backward(
            gradient, down, halves, row_weights, sources, table
        )
        for_rows = kernels.product(for_halves, [up.mT for up in ups], None, table)
        sides = [(gradient, inner, True)]
        sides += [(half, tokens, False) for half in for_halves.chunk(len(ups), dim=1)]
        for_stacks = [
            kernels.weight_gradient(left, right, sources, ends, gathers_left) if wanted else None
            for (left, right, gathers_left), wanted in zip(
                sides, ctx.needs_input_grad[5:], strict=False
            )
        ]
        for_stacks += [None] * (len(ups) == 1)
        return kernels.added(for_rows, slots), for_row_weights, None, None, None, *for_stacks


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, sources: Tensor, slots: Tensor, ends: Tensor, weight: Tensor
    ) -> Tensor:
        table = kernels.tile_table(ends, len(sources))
        ctx.save_for_backward(tokens, sources, slots, ends, table, weight)
        return kernels.product(tokens, [weight], sources, table)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tokens, sources, slots, ends, table, weight = ctx.saved_tensors
        for_rows, for_weight = kernels.product(gradient, [weight.mT], None, table), None
        if ctx.needs_input_grad[4]:
            for_weight = kernels.weight_gradient(gradient, tokens, sources, ends, False)
        return kernels.added(for_rows, slots), None, None, None, for_weight
