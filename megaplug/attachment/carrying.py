"""Lets the gates' loss terms ride on a model's outputs, for a loop that makes its own loss of them.

The loop calls `backward` on a loss that lacks those terms. Its gradient passes through the outputs,
and there the terms get the gradient that they would have had as a part of it. `scale` is
what a gradient scaler multiplies that loss by, or None if there may be one and nobody has said.
"""

from typing import Any

import torch
from torch import Tensor

from megaplug.errors import TrainingError


def carry(output: Tensor, terms: Tensor, scale: float | None) -> Tensor:
    """The same `output`, whose backward pass is that of `terms` too."""
    carrier: Tensor = _Carry.apply(output, terms, scale)
    return carrier


def carry_unless_used(output: Tensor, terms: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    """The same, but it also returns `terms`. A loss that includes those counts them just once."""
    both: tuple[Tensor, Tensor] = _CarryUnlessUsed.apply(output, terms, scale)
    return both


class _Carry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, terms: Tensor, scale: float | None) -> Tensor:
        ctx.one, ctx.scale = torch.ones_like(terms), scale
        return output.detach()  # which, unlike a view, may be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, _gradient_of_terms(ctx), None


class _CarryUnlessUsed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, output: Tensor, terms: Tensor, scale: float | None
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.one, ctx.scale = torch.ones_like(terms), scale
        return output.detach(), terms.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Any, own: Tensor | None) -> tuple[Any, Tensor, None]:
        return gradient, _gradient_of_terms(ctx) if own is None else own, None


def _gradient_of_terms(ctx: Any) -> Any:
    if ctx.scale is None:
        raise TrainingError(
            "In fp16, gates cannot learn from a loss of your own: a GradScaler would scale that "
            "loss and not their penalty. Train in bf16, call backward on the model's own loss, or "
            "use a Trainer with megaplug.TrainerCallback."
        )
    return ctx.one * ctx.scale
