"""The gates in a pass of the reference model, as opposed to the model that is being trained.

Preference training compares the two. To save memory it often gets the reference from the same
module, by turning its adapters off. What the gates have learned since is then turned off too.
"""

import sys
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from megaplug.base.callers import frames_of
from megaplug.gateskip.forward_state import ForwardState
from megaplug.gateskip.hooks import GateInputs
from megaplug.models.shards import gathered

_TRL_ADAPTER = "ref"  # its copy of an adapter that was trained before


class Reference:
    """`start` is the threshold, weights, biases and stand-ins of gates that came with the model."""

    def __init__(self, model: nn.Module, start: list[Tensor]) -> None:
        self._model, self._start = model, [gathered(one).detach().clone() for one in start]

    def is_running(self) -> bool:
        if getattr(self._model, "peft_config", None):
            for layer in self._model.modules():
                if hasattr(layer, "base_layer"):
                    return bool(layer.disable_adapters or layer.active_adapters == [_TRL_ADAPTER])
        return "trl" in sys.modules and not torch.is_grad_enabled() and _trl_precomputes()

    def gate_inputs(self, real: Tensor, first: Tensor) -> Iterator[GateInputs]:
        """For each branch, or for none if the model began without gates."""
        if self._start:
            threshold, weight, *rest = self._start = [one.to(real.device) for one in self._start]
            state = ForwardState(threshold.expand(len(weight)), real, first, False)
            yield from state.gate_inputs(weight, *rest)


@torch.compiler.disable
def _trl_precomputes() -> bool:
    """Without adapters, TRL may run the model itself before training, and tells it nothing."""
    return bool(frames_of("compute_ref_log_probs"))
