"""Real skipping in training: an MLP gets only the tokens that it keeps, and its stand-in the rest.

A gate learns from what a branch would have given to a token that skipped it. So this begins once
the gates are frozen, and the gradients are then those of masking. Attention is always masked: its
queries and its output are a small part of a block.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megaplug.gateskip.stand_ins import StandIn, output_of
from megaplug.models.nf4 import Nf4Linear
from megaplug.models.structure import Branch

# On a GPU the host must wait for each MLP's count of tokens, which rules out a CUDA graph. That
# pays from this many FLOPs in one MLP's forward pass.
LEAST_GPU_FLOPS = 8e11


def can_gather(branch: Branch) -> bool:
    """A router is balanced on every token, and FP8's layers need a fixed count of them."""
    return not branch.attends and not any(
        hasattr(part, "experts")
        or (isinstance(part, nn.Linear) and type(part) not in (nn.Linear, Nf4Linear))
        for part in branch.body.modules()
    )


class Gathered:
    """One MLP's tokens in one pass, from the (batch, seq) mask of those that it keeps."""

    def __init__(self, kept: Tensor, x: Tensor, stand_in: StandIn | None) -> None:
        self._x, self._stand_in, self._kept = x, stand_in, _Rows.of(kept)
        self._skipped = None if stand_in is None else _Rows.of(~kept)

    def branch_input(self) -> Tensor:
        """The kept tokens, as one sequence."""
        return self._kept.take(self._x)[None]

    def finished(self, update: Tensor) -> Tensor:
        """For every token, what the branch gave it, or else its stand-in's output or zeros."""
        whole = self._kept.spread(update)
        if self._skipped is not None and self._stand_in is not None:
            others = output_of(self._stand_in, self._skipped.take(self._x))
            whole = whole + self._skipped.spread(others.to(update.dtype))
        return whole.view(*self._x.shape[:-1], -1)


class _Rows(NamedTuple):
    """Some of a pass's tokens. The first is always listed, so that no product is empty."""

    listed: Tensor
    places: Tensor  # (tokens,) each one's place in that list
    wanted: Tensor  # (tokens, 1)

    @classmethod
    def of(cls, wanted: Tensor) -> "_Rows":
        wanted = wanted.flatten()
        padded = wanted | (torch.arange(len(wanted), device=wanted.device) == 0)
        return cls(padded.nonzero()[:, 0], padded.cumsum(0) - 1, wanted[:, None])

    def take(self, x: Tensor) -> Tensor:
        taken: Tensor = _Move.apply(x.flatten(0, -2), *self, True)
        return taken

    def spread(self, rows: Tensor) -> Tensor:
        spread: Tensor = _Move.apply(rows.flatten(0, -2), *self, False)
        return spread


class _Move(torch.autograd.Function):
    """Taking and spreading are each other's gradient, and both only read by index. Autograd's own
    gradient of an index adds atomically, which is slow in bf16."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, listed: Tensor, places: Tensor, wanted: Tensor, takes: bool
    ) -> Tensor:
        ctx.save_for_backward(listed, places, wanted)
        ctx.takes = takes
        return _moved(x, _Rows(listed, places, wanted), takes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _moved(gradient, _Rows(*ctx.saved_tensors), not ctx.takes), None, None, None, None


def _moved(x: Tensor, rows: _Rows, takes: bool) -> Tensor:
    if takes:
        return torch.where(rows.wanted, x, 0).index_select(0, rows.listed)
    return torch.where(rows.wanted, x.index_select(0, rows.places), 0)
