"""Tells how far a change to a model moves its predictions on one batch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from megaplug.base.causal_lm import CausalLM
from megaplug.models.modes import evaluating
from megaplug.models.positions import real_positions

Hook = tuple[Any, Callable[..., Any]]  # a module, and a forward hook for it
AT_ONCE = 256  # tokens whose logits are in fp32


class Probe:
    """It holds the batch's logits whole, so keep that small."""

    def __init__(self, model: CausalLM, inputs: Mapping[str, Tensor]) -> None:
        self.model, self._inputs = model, inputs
        self._whole = self._logits()

    def divergence(self, hooks: Sequence[Hook] = ()) -> float:
        """The mean KL divergence of the model as it is now, with these hooks, from what it was."""
        with ExitStack() as stack:
            for module, hook in hooks:
                stack.enter_context(module.register_forward_hook(hook))
            logits = self._logits()
        divergences = []
        for pair in zip(self._whole.split(AT_ONCE), logits.split(AT_ONCE), strict=True):
            before, now = (part.float().log_softmax(-1) for part in pair)
            divergences.append((before.exp() * (before - now).nan_to_num()).sum(-1))
        return float(torch.cat(divergences).mean())

    def _logits(self) -> Any:
        real = real_positions(self._inputs.get("attention_mask"), self._inputs["input_ids"])
        with evaluating(self.model):
            return self.model(**self._inputs, use_cache=False).logits[real]
