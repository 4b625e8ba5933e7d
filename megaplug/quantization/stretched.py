"""A frozen linear layer that gives the gradient of its blocks' stretches, in place of its weight's.

The weight then needs neither an fp32 master nor a gradient that outlasts the layer's backward pass.
"""

from typing import Any

import torch
from torch import Tensor, nn

from megaplug.models.technique import TrainingOnly
from megaplug.quantization.grids import Grid


class Tap(TrainingOnly):
    """Its parameter is never read. It is there for its gradient, which FSDP shards and reduces."""

    def __init__(self, weight: Tensor, grid: Grid) -> None:
        super().__init__()
        rows, width = weight.shape
        self.blocks = nn.Parameter(torch.zeros(rows, width // grid.block_size, device="cpu"))

    def _save_to_state_dict(self, *_: Any) -> None:
        """A checkpoint has no use for it."""


class StretchedLinear(nn.Linear):
    tap: Tap

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = _Product.apply(input, self.weight, self.tap.blocks)
        return output if self.bias is None else output + self.bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, blocks: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.blocks = blocks.shape[1]
        return x @ weight.T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
        x, weight = ctx.saved_tensors
        for_weight = gradient.flatten(0, -2).T @ x.flatten(0, -2)
        for_blocks = (for_weight.float() * weight).unflatten(1, (ctx.blocks, -1)).sum(2)
        return gradient @ weight, None, for_blocks.to(weight.dtype)
