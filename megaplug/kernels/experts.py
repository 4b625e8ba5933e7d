"""The fused experts' operators. Their reference is `models/experts/grouped.py`.

Weights are (experts, outputs, inputs). Rows are sorted by expert, expert i's stop before row
`ends[i]`, and row r is a copy of token `sources[r]`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megaplug.kernels import operators

TILE_ROWS = 128


def tile_table(ends: Tensor, rows: int) -> Tensor:
    """(tiles, 3): each tile's expert, its first row, and the end of the expert's rows.

    It has room for any routing, so the host need not know it. A spare tile starts past its end.
    """
    starts = torch.cat([ends.new_zeros(1), ends[:-1]])
    counts = (ends - starts + TILE_ROWS - 1) // TILE_ROWS
    lasts = counts.cumsum(0)
    numbers = torch.arange(rows // TILE_ROWS + len(ends), device=ends.device)
    experts = torch.searchsorted(lasts, numbers, right=True).clamp(max=len(ends) - 1)
    firsts = starts[experts] + TILE_ROWS * (numbers - (lasts - counts)[experts])
    return torch.stack([experts.int(), firsts.int(), ends[experts]], 1)


def product(x: Tensor, weights: list[Tensor], sources: Tensor | None, table: Tensor) -> Tensor:
    """Each row times its expert's matrix. Without `sources`, `x` holds the rows themselves.

    Two `weights` take a half of each row, and their results are added.
    """
    out: Tensor = torch.ops.megaplug.expert_product(x, weights, sources, table)
    return out


def swiglu(
    tokens: Tensor, ups: list[Tensor], row_weights: Tensor, sources: Tensor, table: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's gate and up, side by side, and its `silu(gate) * up` times its fp32 weight.

    `ups` are those two matrices, or one with the gate's outputs first.
    """
    halves, inner = torch.ops.megaplug.expert_swiglu(tokens, ups, row_weights, sources, table)
    return halves, inner


def swiglu_backward(
    gradient: Tensor,
    down: Tensor,
    halves: Tensor,
    row_weights: Tensor,
    sources: Tensor,
    table: Tensor,
) -> tuple[Tensor, Tensor]:
    """From the tokens' gradient after `down`, those of the halves and of the rows' weights."""
    arguments = gradient, down, halves, row_weights, sources, table
    for_halves, for_row_weights = torch.ops.megaplug.expert_swiglu_backward(*arguments)
    return for_halves, for_row_weights


def weight_gradient(
    left: Tensor, right: Tensor, sources: Tensor, ends: Tensor, gathers_left: bool
) -> Tensor:
    """Each expert's `left.T @ right` over its rows. The side that is gathered holds tokens."""
    out: Tensor = torch.ops.megaplug.expert_weight_gradient(
        left, right, sources, ends, gathers_left
    )
    return out


def added(rows: Tensor, slots: Tensor) -> Tensor:
    """The sum of each token's rows, which are `slots[token]`."""
    out: Tensor = torch.ops.megaplug.expert_sum(rows, slots)
    return out


def _launching(name: str) -> Callable[..., Any]:
    return operators.launching("experts_triton", f"launch_{name}")


def _empty_swiglu(
    tokens: Tensor, ups: list[Tensor], _: Tensor, sources: Tensor, table: Tensor
) -> tuple[Tensor, Tensor]:
    rows, width = sources.shape[0], len(ups) * ups[0].shape[1]
    return tokens.new_empty(rows, width), tokens.new_empty(rows, width // 2)


operators.define(
    "expert_product(Tensor x, Tensor[] weights, Tensor? sources, Tensor table) -> Tensor",
    _launching("product"),
    lambda x, weights, sources, _: x.new_empty(
        (x if sources is None else sources).shape[0], weights[0].shape[1]
    ),
)
operators.define(
    "expert_swiglu(Tensor tokens, Tensor[] ups, Tensor row_weights, Tensor sources, Tensor table) "
    "-> (Tensor, Tensor)",
    _launching("swiglu"),
    _empty_swiglu,
)
operators.define(
    "expert_swiglu_backward(Tensor gradient, Tensor down, Tensor halves, Tensor row_weights, "
    "Tensor sources, Tensor table) -> (Tensor, Tensor)",
    _launching("swiglu_backward"),
    lambda _, down, halves, weights, *rest: (torch.empty_like(halves), torch.empty_like(weights)),
)
operators.define(
    "expert_sum(Tensor rows, Tensor slots) -> Tensor",
    _launching("sum"),
    lambda rows, slots: rows.new_empty(slots.shape[0], rows.shape[1]),
)
operators.define(
    "expert_weight_gradient(Tensor left, Tensor right, Tensor sources, Tensor ends, "
    "bool gathers_left) -> Tensor",
    _launching("weight_gradient"),
    lambda left, right, _, ends, *rest: left.new_empty(
        ends.shape[0], left.shape[1], right.shape[1]
    ),
)
