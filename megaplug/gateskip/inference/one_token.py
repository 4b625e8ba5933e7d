"""Keeps the hooks' inputs from one token to the next.

On a CPU, making them anew costs a small model a noticeable share of each token's time. They are
views, so they hold for as long as the tensors that they show stay where they are.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from megaplug.gateskip.forward_state import ForwardState
from megaplug.gateskip.hooks import GateInputs


class OneTokenInputs:
    def __init__(self) -> None:
        self._addresses: list[int] = []
        self._inputs: list[GateInputs] = []

    def of(self, threshold: Tensor, weights: Sequence[Tensor], first: Tensor) -> list[GateInputs]:
        """`weights` are those of `Gates.forward`, and `first` is (1, 1)."""
        if (addresses := [t.data_ptr() for t in (threshold, *weights)]) != self._addresses:
            with torch.inference_mode(False):  # or only that mode could change it
                forced = first.new_zeros(1)
            state = ForwardState(threshold.expand(len(weights[0])), forced, forced, False)
            inputs = state.gate_inputs(*(weight.detach() for weight in weights))
            self._addresses, self._inputs = addresses, list(inputs)
        self._inputs[0].forced.copy_(first[0])
        return self._inputs
