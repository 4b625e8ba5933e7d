"""What one gate decided in a pass that really skips, in the form that suits the machine."""

import math
from typing import Any

import torch
from torch import Tensor

from megaplug.kernels.kept_rows import NORM_EPS, gate_scales, list_rows


class Choice:
    """`scales` is (tokens,), with zeros for the skipped."""

    def __init__(self, residual: Tensor, *gate: Any) -> None:
        self.scales = gate_scales(residual.flatten(0, -2), *gate)

    def scaled(self, update: Tensor) -> Tensor:
        return update * self.scales.to(update.dtype).view(*update.shape[:-1], 1)


class OnDevice(Choice):
    """Tensors that kernels read, so that the host never learns what was decided."""

    def __init__(self, residual: Tensor, *gate: Any) -> None:
        super().__init__(residual, *gate)
        self.listed = list_rows(self.scales) if len(self.scales) > 1 else None


class OnDeviceWaiting(OnDevice):
    """The same for a long prompt. There cuBLAS is so much faster than our kernel in an MLP that it
    pays for the host to wait, and tell it how many tokens are kept."""


class OnHost(Choice):
    """`rows` are the kept tokens' numbers, or None if every token is to be computed."""

    def __init__(self, residual: Tensor, *gate: Any) -> None:
        super().__init__(residual, *gate)
        self.rows: Tensor | None = None
        self.empty = False
        if not torch.compiler.is_compiling():  # which would compile anew for each count
            rows = self.scales.nonzero()[:, 0]
            self.rows, self.empty = rows if len(rows) < len(self.scales) else None, not len(rows)


class OneToken(Choice):
    """The same for a single token on a CPU, where a tensor operation costs more than the gate."""

    _NONE = torch.empty(0, dtype=torch.int64, device="cpu")

    def __init__(self, residual: Tensor, *gate: Any) -> None:
        weight, bias, threshold, forced = gate
        state = residual.reshape(-1).float()
        size = math.sqrt(state.dot(state).item() / weight.shape[0] + NORM_EPS)
        logit = state.dot(weight).item() / size + bias.item()
        kept = logit >= threshold.item() or forced.item()
        self.scale = (1 + math.tanh(logit / 2)) / 2 if kept else 0.0
        self.rows, self.empty = None if kept else self._NONE, not kept

    def scaled(self, update: Tensor) -> Tensor:
        return update * self.scale
