"""The tokens that one gate keeps in a pass that really skips, with a class for each strategy."""

import math

import torch
from torch import Tensor

from megaplug.gateskip.stand_ins import StandIn, output_of
from megaplug.kernels.kept_rows import FEW_ROWS, NORM_EPS, gate_scales, list_rows

# A gate's weight, its bias, its threshold, and the tokens that may not skip.
Gate = tuple[Tensor, Tensor, Tensor, Tensor]


class Choice:
    """A gate's decision. `scales` is (tokens,), with zeros for the skipped."""

    indices: Tensor | None = None  # the kept tokens, if the host knows them and some are skipped

    def __init__(self, residual: Tensor, gate: Gate, stand_in: StandIn | None) -> None:
        self.stand_in, self.has_stood_in = stand_in, False  # whether its MLP ran with the branch's
        self.scales = gate_scales(residual.flatten(0, -2), *gate, scaled=stand_in is None)

    def finished(self, update: Tensor, x: Tensor | None) -> Tensor:
        """The gated branch's output, from what the branch gave and what it was given."""
        scales = self.scales.to(update.dtype).view(*update.shape[:-1], 1)
        if self.stand_in is None:
            return update * scales
        if self.has_stood_in:
            return torch.where(scales != 0, update, update + self.stand_in.offset)
        return torch.where(scales != 0, update, output_of(self.stand_in, x).to(update.dtype))


class OnDevice(Choice):
    """The decision stays in tensors that kernels read, so the host never waits for it."""

    _MOST_UNLISTED = FEW_ROWS

    def __init__(self, residual: Tensor, gate: Gate, stand_in: StandIn | None) -> None:
        super().__init__(residual, gate, stand_in)
        self.listed = list_rows(self.scales) if len(self.scales) > self._MOST_UNLISTED else None


class OnDeviceWaiting(OnDevice):
    """For a long prompt, the host waits to learn how many tokens are kept. It can then call cuBLAS,
    which at that size is so much faster than our kernel that the wait pays."""

    _MOST_UNLISTED = 0  # the count is read from the list

    def __init__(self, residual: Tensor, gate: Gate, stand_in: StandIn | None) -> None:
        super().__init__(residual, gate, stand_in)
        self.count: Tensor | None = None  # on the host, once it has waited
        self.precomputed: dict[str, Tensor] = {}  # by layer, what the device computed meanwhile


class OnHost(Choice):
    """The host knows the kept tokens: `indices` lists them, or is None if all are computed."""

    _NO_TOKENS = torch.empty(0, dtype=torch.int64, device="cpu")

    def __init__(self, residual: Tensor, gate: Gate, stand_in: StandIn | None) -> None:
        self.stand_in, self.empty, self._scale = stand_in, False, None
        self._masks = torch.compiler.is_compiling()  # or each count of tokens would compile anew
        if self._masks:
            super().__init__(residual, gate, stand_in)
        elif residual.numel() == residual.shape[-1]:
            if (scale := _one_scale(residual, *gate)) is None:
                self.indices, self.empty = self._NO_TOKENS, True
            self._scale = scale or 0.0
        else:
            super().__init__(residual, gate, stand_in)
            kept = self.scales.nonzero()[:, 0]
            self.indices, self.empty = kept if len(kept) < len(self.scales) else None, not len(kept)

    def finished(self, update: Tensor, x: Tensor | None) -> Tensor:
        if self.stand_in is None and self._scale is not None:
            return update * self._scale
        if self.stand_in is None or self._masks:
            return super().finished(update, x)
        if self.indices is None:
            return update
        if self.empty:
            return output_of(self.stand_in, x).to(update.dtype).expand_as(update)
        skipped = (self.scales == 0).view(update.shape[:-1])
        others = output_of(self.stand_in, None if x is None else x[skipped])
        return update.index_put((skipped,), others.to(update.dtype))


def _one_scale(
    residual: Tensor, weight: Tensor, bias: Tensor, threshold: Tensor, forced: Tensor
) -> float | None:
    """A single token's scale, or None if it skips. NumPy's calls cost far less than PyTorch's."""
    state = residual.float().numpy().ravel()
    rms = math.sqrt(state.dot(state) / state.size + NORM_EPS)
    logit = float(state.dot(weight.numpy())) / rms + bias.item()
    return (1 + math.tanh(logit / 2)) / 2 if logit >= threshold.item() or forced.item() else None
