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


class OnHost(Choice):
    """`rows` are the kept tokens' numbers, or None if every token is to be computed."""

    def __init__(self, residual: Tensor, *gate: Any) -> None:
        super().__init__(residual, *gate)
        self.rows: Tensor | None = None
        self.empty, self._kept = False, self.scales != 0
        if not torch.compiler.is_compiling():
            rows = self._kept.nonzero()[:, 0]
            self.rows, self.empty = rows if len(rows) < len(self._kept) else None, not len(rows)
        elif torch._dynamo.config.capture_dynamic_output_shape_ops:
            # Compiled code cannot ask whether the count is 0, so the first row is always computed.
            self._kept = self._kept | (torch.arange(len(self._kept), device=residual.device) == 0)
            self.rows = self._kept.nonzero()[:, 0]
            torch._check(self.rows.shape[0] > 0)

    def scattered(self, values: Tensor) -> Tensor:
        """A row for each kept token -> one for each token, with zeros for the skipped."""
        assert self.rows is not None
        if not torch.compiler.is_compiling():
            whole = values.new_zeros(len(self._kept), values.shape[1])
            return whole.index_copy_(0, self.rows, values)
        # As a gather, it fuses into whatever reads it.
        numbers = torch.arange(self.rows.shape[0], device=values.device)
        places = numbers.new_zeros(len(self._kept)).index_copy(0, self.rows, numbers)
        return torch.where(self._kept[:, None], values[places], 0)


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

    def scattered(self, values: Tensor) -> Tensor:
        return values.new_zeros(1, values.shape[1])
