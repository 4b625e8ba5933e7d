"""Runs the blocks' linear layers in FP8 through torchao, with one scale a tensor."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear

from megaplug.kernels.rescale import FP8_SIZE_STEP
from megaplug.models.structure import find_blocks

NARROWEST = 64  # a narrower layer gains nothing, and may be a router


class _Linear(Float8Linear):  # type: ignore[misc]
    """Evaluation is not rounded, so that it scores the model as it will be saved."""

    def forward(self, input: Tensor) -> Any:
        if self.training:
            return super().forward(input)
        return torch.nn.functional.linear(input, self.weight, self.bias)


def convert_to_fp8(model: Any) -> int:
    """Changes the layers of an attached model that FP8 can serve, and returns their number.

    The parameters stay the same objects. The chunked loss's gradients go to FP8 too.
    """
    model.forward.options = dataclasses.replace(model.forward.options, fp8=True)
    config, count = Float8LinearConfig(pad_inner_dim=True), 0
    for parent in list(find_blocks(model)[1].modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear and all(
                size > NARROWEST and size % FP8_SIZE_STEP == 0 for size in child.weight.shape
            ):
                setattr(parent, name, _Linear.from_float(child, config).train(child.training))
                count += 1
    return count
