"""Quantization-aware training, as a technique.

The model's weights always hold exactly what the file will, so its forward pass needs no change. The
optimizer trains other numbers in their place:

- each weight's *position* on the grid, which is rounded to a level. It takes the weight's gradient
  as if nothing were rounded, which is the straight-through estimator.
- each block's *stretch*, the logarithm of a factor on its scale.

After each update the weights are made anew from those. FSDP shards rows and a block lies within a
row, so every rank does all this for its own shard.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from megaplug.base.causal_lm import CausalLM
from megaplug.config import OptimConfig
from megaplug.models.technique import Technique, TrainingOnly
from megaplug.quantization.grids import Grid, Scales
from megaplug.quantization.packing import pack
from megaplug.quantization.search import search_scales

# A position's rate is a share of its grid's span, so it suits weights of any size.
POSITION_LR, STRETCH_LR = 1.5e-4, 1e-3
COARSE_LR_FACTOR = 4  # below 4 bits, the weights have further to go


@dataclass(frozen=True)
class Target:
    """How the file will hold one of the model's parameters."""

    grid: Grid
    transposed: bool = False  # whether its blocks run down the parameter's columns
    importance: Tensor | None = None


class Rounding(Technique):
    """`targets` are by parameter name. A frozen parameter is rounded once, and stays so.

    Without `moves_weights` each weight keeps its level, and only the stretches are trained.
    """

    def __init__(
        self, targets: Mapping[str, Target], moves_weights: bool, lr_factor: float = 1
    ) -> None:
        self.targets, self._moves_weights, self._lr_factor = targets, moves_weights, lr_factor
        self._tensors: dict[str, _RoundedTensor] = {}

    @torch.no_grad()
    def start(self, model: CausalLM) -> None:
        """Rounds the weights. Call it once they are sharded."""
        for name, target in self.targets.items():
            weight = model.get_parameter(name)
            self._tensors[name] = _RoundedTensor(weight, target, self._moves_weights)
        model.rounding = _State(self._tensors.values())

    def parameter_groups(self, optim: OptimConfig) -> list[dict[str, Any]]:
        trained = self._trained()
        groups = [{"params": [one.stretches for one in trained], "lr": STRETCH_LR}]
        for grid in dict.fromkeys(one.grid for one in trained if self._moves_weights):
            rate = POSITION_LR * (COARSE_LR_FACTOR if grid.bits < 4 else 1)
            positions = [one.positions for one in trained if one.grid == grid]
            groups.append({"params": positions, "lr": rate * (grid.levels[-1] - grid.levels[0])})
        # The gradient of a position is that of its weight times a small step, hence the small eps.
        rest = {"weight_decay": 0.0, "eps": 1e-14}
        return [
            group | rest | {"lr": cast(float, group["lr"]) * self._lr_factor} for group in groups
        ]

    @torch.no_grad()
    def before_update(self) -> None:
        for tensor in self._trained():
            tensor.take_gradient()

    @torch.no_grad()
    def after_update(self) -> None:
        for tensor in self._trained():
            tensor.write_weight()

    @torch.no_grad()
    def packed(self) -> dict[str, Tensor]:
        """Each parameter's blocks of bytes, sharded by rows."""
        return {name: tensor.packed() for name, tensor in self._tensors.items()}

    def _trained(self) -> list["_RoundedTensor"]:
        return [tensor for tensor in self._tensors.values() if tensor.stretches.requires_grad]


class _State(TrainingOnly, nn.ModuleList):
    """A part of the model, so that checkpoints hold it."""


class _RoundedTensor(nn.Module):
    """One parameter's state. Its tensors have the file's rows, and are sharded by them."""

    def __init__(self, weight: nn.Parameter, target: Target, moves: bool) -> None:
        super().__init__()
        self.grid, self._transposed = target.grid, target.transposed
        self._weight = (cast(DTensor, weight),)  # in a tuple, so that it is not registered twice
        rows = self._rows_of(weight)
        scales = search_scales(rows, self.grid, target.importance)
        for name, part in vars(scales).items():
            self.register_buffer(name, self._sharded(part))
        stretches = torch.zeros_like(scales.d, dtype=torch.float32)
        self.stretches = nn.Parameter(self._sharded(stretches), weight.requires_grad)
        positions = scales.positions(self.grid.grouped(rows))
        self.positions: Tensor
        if moves and weight.requires_grad:
            self.positions = nn.Parameter(self._sharded(positions))
        else:  # a byte is enough
            levels = self.grid.nearest(positions).to(torch.int8)
            self.register_buffer("positions", self._sharded(levels))
        self.write_weight()

    def take_gradient(self) -> None:
        (weight,) = self._weight
        if weight.grad is None:
            return
        gradient, values = (self.grid.grouped(self._rows_of(t)) for t in (weight.grad, weight))
        weight.grad = None
        self.stretches.grad = self._sharded((gradient * values).sum((-2, -1), keepdim=True))
        if self.positions.requires_grad:
            self.positions.grad = self._sharded(gradient.mul_(self._scales().steps))

    def write_weight(self) -> None:
        (weight,), positions = self._weight, _local(self.positions)
        if self.positions.requires_grad:  # or one could wander so far off that it never came back
            positions.clamp_(self.grid.levels[0] - 0.5, self.grid.levels[-1] + 0.5)
            positions = self.grid.nearest(positions)
        rows = self._scales().weights(positions).flatten(-3)
        if self._transposed:
            rows = _local(
                cast(Any, self._sharded(rows).T).redistribute(placements=weight.placements)
            )
        _local(weight).copy_(rows)

    def packed(self) -> Tensor:
        levels = self.grid.nearest(_local(self.positions).float())
        return self._sharded(pack(self.grid, self._scales(), levels))

    def _scales(self) -> Scales:
        held = (_local(self.get_buffer(name)) for name in ("d", "dmin", "scales", "minimums"))
        return Scales(*held).stretched(_local(self.stretches).exp())

    def _rows_of(self, tensor: Any) -> Tensor:
        """This rank's share of the file's rows of a tensor that is laid out like the weight."""
        if self._transposed:
            tensor = tensor.T.redistribute(placements=tensor.placements)
        return _local(tensor).contiguous()

    def _sharded(self, rows: Tensor) -> Tensor:
        (weight,) = self._weight
        shape = torch.Size((weight.shape[int(self._transposed)], *rows.shape[1:]))
        strides = torch.empty(shape, device="meta").stride()
        layout = weight.device_mesh, weight.placements
        return DTensor.from_local(rows, *layout, shape=shape, stride=strides).to(rows.device)


def _local(tensor: Tensor) -> Tensor:
    return cast(DTensor, tensor).to_local()
