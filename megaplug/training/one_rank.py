"""Spares one rank the copies that FSDP makes for the sake of other ranks.

FSDP gathers each weight by casting it and copying the result, and reduces each gradient by copying
it into an fp32 buffer. Alone, a rank needs neither. So the gathered copies stay from step to step,
and AdamW writes them along with their fp32 masters. Gradients go to the masters as they are.

While the copies are held, the model shows them as its parameters. `release` brings the masters
back, for whatever uses the model between two steps.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from megaplug.attachment.handle import Handle
from megaplug.base import distributed
from megaplug.models.modes import reshard


@dataclass
class _Weight:
    master: Any
    gathered: nn.Parameter  # what FSDP shows in a pass
    buffer: Tensor  # FSDP's own memory for that, which resharding frees


class OneRankWeights:
    """It does nothing on several ranks, with offloaded weights, or for a model that is whole."""

    def __init__(self, handle: Handle) -> None:
        self.units: dict[Any, list[_Weight]] = {}  # those that stay gathered
        self.copies: dict[Tensor, Tensor] = {}  # by master, what AdamW must write too
        self.keeps_addresses = False  # over a release, as a CUDA graph needs
        self._model, self._is_held = handle.model, False
        self._hooks: list[Any] = []
        is_offloaded = len({weight.device for weight in self._model.parameters()}) > 1
        if distributed.world_size() > 1 or is_offloaded:
            return
        # A technique's own units are small, and it may change their weights in a step.
        own = {unit for technique in handle.techniques for unit in technique.fsdp_units()}
        may_hold = not any(technique.needs_master_weights for technique in handle.techniques)
        for unit in self._model.modules():
            if isinstance(unit, FSDPModule) and unit not in own:
                self._adopt(unit, may_hold)

    def _adopt(self, unit: Any, may_hold: bool) -> None:
        masters = list(unit.parameters())
        unit.unshard()
        pairs = zip(masters, unit.parameters(), strict=True)
        weights = [_Weight(master, one, one.data) for master, one in pairs if one is not master]
        unit.reshard()
        for weight in weights:
            if weight.master.requires_grad:
                weight.master.grad_dtype = None
                hand_over = functools.partial(_hand_over, weight.master, not may_hold)
                self._hooks.append(weight.gathered.register_post_accumulate_grad_hook(hand_over))
        if may_hold:
            unit.set_reshard_after_backward(False, recurse=False)
            self.units[unit] = weights

    @property
    def copied_bytes(self) -> int:
        return sum(copy.nbytes for copy in self.copies.values())

    @torch.no_grad()
    def hold(self) -> None:
        """Before each step. The masters may have been changed since the last `release`."""
        if self._is_held:
            return
        self._is_held = True
        for unit, weights in self.units.items():
            unit.unshard()
            for weight in weights:
                weight.buffer.untyped_storage().resize_(0)
                weight.gathered.data = self._copy_of(weight.master, weight.buffer.dtype)

    def _copy_of(self, master: Any, dtype: torch.dtype) -> Tensor:
        """In its own dtype, a master needs no copy."""
        values: Tensor = master.to_local()
        if dtype == values.dtype:
            return values
        if master not in self.copies:
            self.copies[master] = torch.empty_like(values, dtype=dtype)
        return self.copies[master].copy_(values)

    def release(self) -> None:
        """Leaves the weights to FSDP, until the next `hold`."""
        if self._is_held and self.units:
            reshard(self._model)
            for weight in itertools.chain(*self.units.values()):
                weight.gathered.data = weight.buffer
            if not self.keeps_addresses:
                self.copies.clear()
        self._is_held = False

    def close(self) -> None:
        self.release()
        for hook in self._hooks:
            hook.remove()
        for unit in self.units:
            unit.set_reshard_after_backward(True, recurse=False)
        self.units.clear()
        self.copies.clear()


def _hand_over(master: Any, widen: bool, copy: Any) -> None:
    """The gradients of several micro-batches are summed in the master's dtype."""
    gradient, copy.grad = copy.grad, None
    if master.grad is not None:
        gradient = master.grad.to_local().to(master.dtype).add_(gradient)
    elif widen:
        gradient = gradient.to(master.dtype)
    master.grad = DTensor.from_local(gradient, master.device_mesh, master.placements)
