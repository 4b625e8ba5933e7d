"""Trainable constants that take the place of a model's gates, as a technique.

Each branch gets one factor on its output, which starts at its gate's mean, and one for each channel
of its input. The first alone fall short of the gates. No weight changes, so the export can still be
made from the saved folder, tensor by tensor.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from megaplug.attachment.model_folder import Constants
from megaplug.base.causal_lm import CausalLM
from megaplug.config import OptimConfig
from megaplug.models.io.saving import gather_state
from megaplug.models.structure import find_branches
from megaplug.models.technique import Technique, TrainingOnly

OUTPUT_LR, INPUT_LR = 0.05, 0.02


class _Factors(TrainingOnly):
    def __init__(self, means: Tensor, width: int) -> None:
        super().__init__()
        self.outputs = nn.Parameter(means)  # (branches,)
        self.inputs = nn.Parameter(torch.ones(len(means), width))


class BranchScales(Technique):
    needs_master_weights = False

    def __init__(self, model: CausalLM, means: Mapping[str, float]) -> None:
        self._model, self._branches, width = model, find_branches(model), model.config.hidden_size
        self._factors = _Factors(torch.tensor([means[b.name] for b in self._branches]), width)
        self._with_inputs = {  # those whose norm has weights to fold a factor into
            branch.name
            for branch in self._branches
            if {weight.shape for weight in branch.norm.parameters()} == {(width,)}
        }

    def install(self) -> None:
        self._model.branch_scales = self._factors
        for at, branch in enumerate(self._branches):
            branch.last.register_forward_hook(functools.partial(self._scale, "outputs", at))
            if branch.name in self._with_inputs:
                branch.norm.register_forward_hook(functools.partial(self._scale, "inputs", at))

    def parameter_groups(self, optim: OptimConfig) -> list[dict[str, Any]]:
        return [
            {"params": [self._factors.outputs], "lr": OUTPUT_LR},
            {"params": [self._factors.inputs], "lr": INPUT_LR},
        ]

    def constants(self) -> Constants | None:
        """Every rank must call it, and rank 0 gets them."""
        if not (found := gather_state(self._factors.state_dict())):
            return None
        rows = zip((branch.name for branch in self._branches), found["inputs"], strict=True)
        inputs = dict(rows)
        return Constants(
            dict(zip(inputs, found["outputs"].tolist(), strict=True)),
            {
                name: factors.clone()
                for name, factors in inputs.items()
                if name in self._with_inputs
            },
        )

    def _scale(self, kind: str, at: int, _: nn.Module, args: Any, output: Any) -> Any:
        update: Tensor = output[0] if isinstance(output, tuple) else output
        update = (update * getattr(self._factors, kind)[at]).to(update.dtype)
        return (update, *output[1:]) if isinstance(output, tuple) else update
