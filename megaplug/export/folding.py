"""Replaces each gate by constants, for runtimes that have no gates.

A branch ends in a linear layer or a norm, so a constant factor can be multiplied into that weight.
"""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megaplug.attachment.model_folder import Constants
from megaplug.base.causal_lm import CausalLM
from megaplug.errors import ExportError
from megaplug.models.structure import find_branches

# The weight and bias of whatever writes a branch's output, every expert's included.
_LAST_PROJECTION = re.compile(
    r"(^|\.)(o_proj|out_proj|c_proj|dense|dense_4h_to_h|down_proj|w2)(\.weight|\.bias|_bias)?$"
)


@dataclass(frozen=True)
class Fold:
    """Changes one weight, so that what its module gives is `scale` times as large."""

    scale: float | Tensor
    offset: float  # what a norm adds to its weight before it multiplies by it: 1 in Gemma

    def __call__(self, weight: Tensor) -> Tensor:
        weight.mul_(self.scale)
        return weight.add_(self.offset * (self.scale - 1)) if self.offset else weight


def folds_for(model: CausalLM, constants: Constants) -> dict[str, Fold]:
    """By parameter name. The model may be on the meta device."""
    folds = {}
    for name, scale in _scales(model, constants).items():
        owner, _, kind = name.rpartition(".")
        folds[name] = Fold(scale, offset_of(model.get_submodule(owner), kind))
    return folds


def _scales(model: CausalLM, constants: Constants) -> dict[str, float | Tensor]:
    """By parameter name, the factors that scale each branch's input and output by `constants`."""
    names = {module: name for name, module in model.named_modules()}
    scales: dict[str, float | Tensor] = {}
    for branch in find_branches(model):
        if branch.name in constants.inputs:
            parameters = branch.norm.named_parameters(prefix=names[branch.norm])
            scales |= {name: constants.inputs[branch.name] for name, _ in parameters}
        if branch.last is not branch.body:
            parameters = branch.last.named_parameters(prefix=names[branch.last])
            scales |= {name: constants.outputs[branch.name] for name, _ in parameters}
            continue
        parameters = branch.body.named_parameters(prefix=names[branch.body])
        if not (last := [name for name, _ in parameters if _LAST_PROJECTION.search(name)]):
            raise ExportError(f"Found no output projection in {type(branch.body).__name__}.")
        scales |= dict.fromkeys(last, constants.outputs[branch.name])
    return scales


def offset_of(module: Any, kind: str) -> float:
    """The `Fold.offset` for a module's parameter of this name."""
    if kind != "weight" or module.weight.ndim != 1:
        return 0
    zeros = {name: torch.zeros(weight.shape) for name, weight in module.named_parameters()}
    signs = 1.0 - torch.arange(len(module.weight)) % 2 * 2
    return round(float(torch.func.functional_call(module, zeros, signs)[0]))
