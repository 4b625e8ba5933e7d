"""Quantization-aware training, as a technique.

The model's weights always hold exactly what the file will, so its forward pass needs no change. The
optimizer trains other numbers in their place:

- each weight's *position* on the grid, which is rounded to a level. It takes the weight's gradient
  as if nothing were rounded, which is the straight-through estimator.
- each block's *stretch*, the logarithm of a factor on its scale.

After each update the weights are made anew from those. FSDP shards rows and a block lies within a
row, so every rank does all this for its own shard.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from megaplug.base.causal_lm import CausalLM
from megaplug.config import OptimConfig
from megaplug.models.technique import Technique, TrainingOnly
from megaplug.quantization.curvature import Batches, measurable_layers
from megaplug.quantization.grids import Grid, Scales
from megaplug.quantization.packing import pack
from megaplug.quantization.search import search_scales
from megaplug.quantization.start import rounded_matrices
from megaplug.quantization.stretched import StretchedLinear, Tap

STRETCH_LR = 1e-3
# A weight that changes its level by chance spoils what error feedback has arranged around it. So it
# starts nearer to its level than it was, and only a steady gradient takes it to the next.
KEPT_OFFSET = 0.5  # of its distance from its level
DRIFT = 0.12  # how far a gradient of pure noise moves it in a whole run, in gaps between levels
ENOUGH_TOKENS = 2**20  # with fewer, the gradient is mostly noise, and the drift is less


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
        self,
        targets: Mapping[str, Target],
        moves_weights: bool,
        steps: int,
        tokens: float,
        lr_factor: float = 1,
    ) -> None:
        """`steps` and `tokens` are those of the whole run."""
        self.targets, self._moves_weights, self._lr_factor = targets, moves_weights, lr_factor
        # Half as much drift again undoes all that training wins, so no factor may raise it.
        drift = DRIFT * min(lr_factor, 1) * min(math.sqrt(tokens / ENOUGH_TOKENS), 1)
        walk = math.sqrt(max(steps, 1) / 3)  # of random unit steps, under a rate that falls to 0
        self._position_lr = drift / walk  # in gaps
        self._tensors: dict[str, _RoundedTensor] = {}
        self._tapped: dict[str, Any] = {}  # layers, by the name of their weight
        self.needs_master_weights = bool(targets)

    def spare_weights(self, model: CausalLM) -> None:
        """Freezes the linear layers that keep their levels. Their stretches are still trained.

        The model may be on the meta device, and is not yet sharded.
        """
        for name, layer in measurable_layers(model).items() if not self._moves_weights else ():
            weight = model.get_parameter(name)
            if name in self.targets and type(layer) is nn.Linear and weight.requires_grad:
                layer.tap = Tap(weight.requires_grad_(False), self.targets[name].grid)
                self._tapped[name] = layer

    @torch.no_grad()
    def start(self, model: CausalLM, batches: Batches = ()) -> None:
        """Rounds the sharded weights, by their curvature on any `batches`."""

        def add(name: str, start: tuple[Scales, Tensor] | None) -> None:
            weight, target = model.get_parameter(name), self.targets[name]
            tap = self._tapped[name].tap if name in self._tapped else None
            tensors[name] = _RoundedTensor(weight, target, self._moves_weights, start, tap)

        tensors: dict[str, _RoundedTensor] = {}
        grids = {name: target.grid for name, target in self.targets.items()}
        for name, scales, positions in rounded_matrices(model, grids, batches):
            add(name, (scales, positions))
        for name in self.targets:
            if name not in tensors:
                add(name, None)
        self._tensors = {name: tensors[name] for name in self.targets}  # as checkpoints number them
        model.rounding = _State(self._tensors.values())
        for layer in self._tapped.values():  # only now, since the curvature needs no such gradient
            layer.__class__ = StretchedLinear

    def parameter_groups(self, optim: OptimConfig) -> list[dict[str, Any]]:
        trained = self._trained()
        stretches = [one.stretches for one in trained]
        groups = [{"params": stretches, "lr": STRETCH_LR * self._lr_factor}]
        for grid in dict.fromkeys(one.grid for one in trained if self._moves_weights):
            gap = (grid.levels[-1] - grid.levels[0]) / (len(grid.levels) - 1)
            positions = [one.positions for one in trained if one.grid == grid]
            groups.append({"params": positions, "lr": self._position_lr * gap})
        # The gradient of a position is that of its weight times a small step, hence the small eps.
        return [group | {"weight_decay": 0.0, "eps": 1e-14} for group in groups]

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

    def __init__(
        self,
        weight: nn.Parameter,
        target: Target,
        moves: bool,
        start: tuple[Scales, Tensor] | None,
        tap: Tap | None,
    ) -> None:
        """`start` has the whole tensor's scales and positions. Without it, they are searched."""
        super().__init__()
        self.grid, self._transposed = target.grid, target.transposed
        self._weight = (cast(DTensor, weight),)  # in a tuple, so that it is not registered twice
        self._tapped = () if tap is None else (tap.blocks,)
        if start is None:
            rows = self._rows_of(weight).float()
            scales = search_scales(rows, self.grid, target.importance)
            positions = scales.positions(self.grid.grouped(rows))
        else:
            scales, positions = start[0].mapped(self._share_of), self._share_of(start[1])
            positions = self.grid.nearest(positions).lerp_(self._bounded(positions), KEPT_OFFSET)
        for name, part in vars(scales).items():
            self.register_buffer(name, self._sharded(part))
        stretches = torch.zeros_like(scales.d, dtype=torch.float32)
        self.stretches = nn.Parameter(self._sharded(stretches), weight.requires_grad or bool(tap))
        self.positions: Tensor
        if moves and weight.requires_grad:
            self.positions = nn.Parameter(self._sharded(positions))
        else:  # a byte is enough
            levels = self.grid.nearest(positions).to(torch.int8)
            self.register_buffer("positions", self._sharded(levels))
        self.write_weight()

    def take_gradient(self) -> None:
        for blocks in self._tapped:
            if blocks.grad is not None:
                self.stretches.grad = self._sharded(_local(blocks.grad)[..., None, None])
            blocks.grad = None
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
        if self.positions.requires_grad:
            positions = self.grid.nearest(self._bounded(positions))
        rows = self._scales().weights(positions).flatten(-3)
        if self._transposed:
            rows = _local(
                cast(Any, self._sharded(rows).T).redistribute(placements=weight.placements)
            )
        _local(weight).copy_(rows)

    def packed(self) -> Tensor:
        levels = self.grid.nearest(_local(self.positions).float())
        return self._sharded(pack(self.grid, self._scales(), levels))

    def _bounded(self, positions: Tensor) -> Tensor:
        """In place. Without it, one could wander so far off that it never came back."""
        return positions.clamp_(self.grid.levels[0] - 0.5, self.grid.levels[-1] + 0.5)

    def _scales(self) -> Scales:
        held = (_local(self.get_buffer(name)) for name in ("d", "dmin", "scales", "minimums"))
        return Scales(*held).stretched(_local(self.stretches).exp())

    def _rows_of(self, tensor: Any) -> Tensor:
        """This rank's share of the file's rows of a tensor that is laid out like the weight."""
        if self._transposed:
            tensor = tensor.T.redistribute(placements=tensor.placements)
        return _local(tensor).contiguous()

    def _share_of(self, whole: Tensor) -> Tensor:
        """This rank's rows of the first rank's result, so that replicas surely agree."""
        (weight,) = self._weight
        shared = distribute_tensor(whole.contiguous(), weight.device_mesh, weight.placements)
        return _local(shared).to(_local(weight).device, copy=True)

    def _sharded(self, rows: Tensor) -> Tensor:
        (weight,) = self._weight
        shape = torch.Size((weight.shape[int(self._transposed)], *rows.shape[1:]))
        strides = torch.empty(shape, device="meta").stride()
        layout = weight.device_mesh, weight.placements
        return DTensor.from_local(rows, *layout, shape=shape, stride=strides).to(rows.device)


def _local(tensor: Tensor) -> Tensor:
    return cast(DTensor, tensor).to_local()
