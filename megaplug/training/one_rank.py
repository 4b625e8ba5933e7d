"""Spares one rank the copies that FSDP makes for the sake of other ranks.

FSDP gathers each weight by casting it and copying the result, and reduces each gradient by copying
it into an fp32 buffer. Alone, a rank needs neither. So the gathered copies stay from step to step,
and AdamW writes them along with their fp32 masters. Gradients go to the masters as they are.

While the copies are held, the model shows them as its parameters. `release` brings the masters
back, for whatever saves or scores the model between two steps.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from megaplug.attachment.handle import Handle
from megaplug.base import distributed


class OneRankWeights:
    """It does nothing on several ranks, with offloaded weights, or for a model that is whole."""

    def __init__(self, handle: Handle) -> None:
        self.units: list[Any] = []  # those that stay gathered
        self.copies: dict[Tensor, Tensor] = {}  # by master, what AdamW must write too
        self._pairs: list[tuple[DTensor, nn.Parameter, Tensor]] = []  # with FSDP's own buffer
        self._hooks: list[Any] = []
        self._is_held = False
        model, masters = handle.model, dict(handle.model.named_parameters())
        is_offloaded = len({weight.device for weight in masters.values()}) > 1
        if distributed.world_size() > 1 or is_offloaded:
            return
        # A technique's own units are small, and it may change their weights in a step.
        own = {unit for technique in handle.techniques for unit in technique.fsdp_units()}
        units = [one for one in model.modules() if isinstance(one, FSDPModule) and one not in own]
        may_hold = not any(technique.needs_master_weights for technique in handle.techniques)
        for unit in units:
            unit.unshard()
        for name, copy in model.named_parameters():
            if copy is not (master := masters[name]):
                self._adopt(master, copy, may_hold)
        for unit in units:
            unit.reshard()
            unit.set_reshard_after_backward(not may_hold, recurse=False)
        self.units = units if may_hold else []

    def _adopt(self, master: Any, copy: nn.Parameter, may_hold: bool) -> None:
        if master.requires_grad:
            master.grad_dtype = None
            hand_over = functools.partial(_hand_over, master, not may_hold)
            self._hooks.append(copy.register_post_accumulate_grad_hook(hand_over))
        if not may_hold:
            return
        # Resharding frees FSDP's buffer, and a CUDA graph needs one that stays where it is.
        self._pairs.append((master, copy, buffer := copy.data))
        buffer.untyped_storage().resize_(0)
        copy.data = master.detach().to_local().to(copy.dtype)
        if copy.dtype != master.dtype:
            self.copies[master] = copy.data

    @torch.no_grad()
    def hold(self) -> None:
        """Before each step. The masters may have been changed since the last `release`."""
        if self._is_held:
            return
        for unit in self.units:
            unit.unshard()
        for master, copy, buffer in self._pairs:
            buffer.untyped_storage().resize_(0)
            copy.data.copy_(master.to_local())
        self._is_held = True

    def release(self) -> None:
        for unit in self.units:
            unit.reshard()
        self._is_held = False

    def close(self) -> None:
        """Leaves the model to FSDP again."""
        self.release()
        for hook in self._hooks:
            hook.remove()
        for _, copy, buffer in self._pairs:
            copy.data = buffer
        for unit in self.units:
            unit.set_reshard_after_backward(True, recurse=False)
        self.copies.clear()


def _hand_over(master: Any, widen: bool, copy: Any) -> None:
    """The gradients of several micro-batches are summed in the master's dtype."""
    gradient, copy.grad = copy.grad, None
    if master.grad is not None:
        gradient = master.grad.to_local().to(master.dtype).add_(gradient)
    elif widen:
        gradient = gradient.to(master.dtype)
    master.grad = DTensor.from_local(gradient, master.device_mesh, master.placements)
