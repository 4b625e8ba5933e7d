"""Tells how far a change to a model moves its predictions on one batch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from megaplug.base.causal_lm import CausalLM
from megaplug.models.modes import evaluating
from megaplug.models.positions import real_positions

Hook = tuple[Any, Callable[..., Any]]  # a module, and a forward hook for it


class Probe:
    """It holds the batch's logits whole, so keep that small."""

    def __init__(self, model: CausalLM, inputs: Mapping[str, Tensor]) -> None:
        self.model, self._inputs = model, inputs
        self._whole = self._log_probabilities()
        self._probabilities = self._whole.exp()

    def divergence(self, hooks: Sequence[Hook] = ()) -> float:
        """The mean KL divergence of the model as it is now, with these hooks, from what it was."""
        with ExitStack() as stack:
            for module, hook in hooks:
                stack.enter_context(module.register_forward_hook(hook))
            gaps = (self._whole - self._log_probabilities()).nan_to_num()
        return float((self._probabilities * gaps).sum(-1).mean())

    def _log_probabilities(self) -> Any:
        real = real_positions(self._inputs.get("attention_mask"), self._inputs["input_ids"])
        with evaluating(self.model):
            logits = self.model(**self._inputs, use_cache=False).logits
        return logits[real].float().log_softmax(-1)
