"""Lets the gates' loss terms ride on a model's outputs, for a loop that makes its own loss of them.

The loop calls `backward` on a loss that lacks those terms. Its gradient passes through the outputs,
and there the terms get the gradient that they would have had as a part of it.
"""

from typing import Any

import torch
from torch import Tensor


def carry(output: Tensor, terms: Tensor) -> Tensor:
    """The same `output`, whose backward pass is that of `terms` too."""
    carrier: Tensor = _Carry.apply(output, terms)
    return carrier


def carry_unless_used(output: Tensor, terms: Tensor) -> tuple[Tensor, Tensor]:
    """The same, but it also returns `terms`. A loss that includes those counts them just once."""
    both: tuple[Tensor, Tensor] = _CarryUnlessUsed.apply(output, terms)
    return both


class _Carry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, terms: Tensor) -> Tensor:
        ctx.one = torch.ones_like(terms)
        return output.detach()  # which, unlike a view, may be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, ctx.one


class _CarryUnlessUsed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, terms: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.one = torch.ones_like(terms)
        return output.detach(), terms.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Any, own: Tensor | None) -> tuple[Any, Tensor]:
        return gradient, ctx.one if own is None else own
