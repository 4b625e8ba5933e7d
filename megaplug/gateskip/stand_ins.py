"""What a token gets in place of a branch that it skips.

Most of the harm in skipping is not that the token needed the whole branch. It is that every later
layer expects the branch's usual output, and gets none. So a skipped attention gives a learned
constant, and a skipped MLP gives a constant plus a narrow SwiGLU. A kept branch is then not scaled
at all, and with nothing skipped the model is exactly the one without gates.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megaplug.kernels.kept_rows import NarrowMlp

WIDTH_STEP = 16  # which keeps a row of 16-bit weights aligned for the GPU
WIDEST = 1024  # since every rank holds all the stand-ins during a pass


class StandIn(NamedTuple):
    """One branch's, for one pass."""

    offset: Tensor  # (hidden,)
    mlp: NarrowMlp | None


def neurons_of(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def output_of(stand_in: StandIn, x: Tensor | None) -> Tensor:
    """`x` is the branch's own input. Only an MLP's stand-in needs it."""
    if stand_in.mlp is None or x is None:
        return stand_in.offset
    gate, up, down = (weight.to(x.dtype) for weight in stand_in.mlp)
    return F.linear(neurons_of(x, gate, up), down, stand_in.offset.to(x.dtype))


class StandIns(nn.Module):
    """Those of all branches, stacked. New ones give zeros."""

    def __init__(self, share: float, hidden: int, mlp_flops: Sequence[int]) -> None:
        """Each narrow MLP takes about that `share` of the FLOPs of the model's smallest."""
        super().__init__()
        steps = round(share * min(mlp_flops) / (6 * hidden * WIDTH_STEP))
        layers, width = len(mlp_flops), min(WIDEST, WIDTH_STEP * max(1, steps))
        self.flops = 6 * hidden * width
        gate, up = torch.randn(2, width, hidden, dtype=torch.float32) / hidden**0.5
        self.gate = nn.Parameter(gate.repeat(layers, 1, 1))
        self.up = nn.Parameter(up.repeat(layers, 1, 1))
        self.down = nn.Parameter(gate.new_zeros(layers, hidden, width))
        self.offset = nn.Parameter(gate.new_zeros(2 * layers, hidden))

    @property
    def stacked(self) -> tuple[Tensor, ...]:
        return self.offset, self.gate, self.up, self.down


def by_branch(weights: Sequence[Tensor]) -> Iterator[StandIn]:
    """From `StandIns.stacked`. A block's attention comes before its MLP."""
    offsets, *matrices = (weight.unbind() for weight in weights)
    for layer, mlp in enumerate(zip(*matrices, strict=True)):
        yield StandIn(offsets[2 * layer], None)
        yield StandIn(offsets[2 * layer + 1], NarrowMlp(*mlp))
