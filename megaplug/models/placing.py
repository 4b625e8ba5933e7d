"""Puts a model on a device for inference, even one that it is too large for."""

import functools
import logging
from typing import Any

import torch
from torch import Tensor, nn

from megaplug.base.causal_lm import CausalLM
from megaplug.models.structure import find_blocks

log = logging.getLogger(__name__)

WORKING_SHARE, WORKING_BYTES = 0.05, 3 * 2**30  # what a pass needs beside the weights, at most


def free_bytes(device: torch.device) -> int:
    """What PyTorch can still allocate on a GPU, within any limit that the process has been set."""
    free, total = torch.cuda.mem_get_info(device)
    used, limit = (
        torch.cuda.memory_allocated(device),
        torch.cuda.get_per_process_memory_fraction(device.index),
    )
    return int(min(free + torch.cuda.memory_reserved(device), limit * total)) - used


def place(model: CausalLM, device: torch.device) -> CausalLM:
    """The last blocks stay on the host if they must, and visit the device for each pass."""
    if device.type != "cuda":
        return model.to(device)
    size, free = _bytes_of(model), free_bytes(device)
    return place_within(
        model, device, free - min(free // 3, WORKING_BYTES + int(WORKING_SHARE * size))
    )


def place_within(model: CausalLM, device: torch.device, room: int) -> CausalLM:
    excess, visitors = _bytes_of(model) - room, []
    for block in reversed(find_blocks(model)[1]) if excess > 0 else ():
        if excess > 0:
            excess -= _bytes_of(block)
            visitors.append(block)
    if visitors:
        log.info(
            "The model does not fit on the GPU, so %d blocks are copied there for each pass.",
            len(visitors),
        )
    homes = [{weight: weight.data for weight in block.parameters()} for block in visitors]
    for weight in (weight for home in homes for weight in home):
        weight.data = weight.new_empty(0)
    model.to(device)
    for block, home in zip(visitors, homes, strict=True):
        _go(home, None)
        block.register_forward_pre_hook(functools.partial(_go, home, device))
        block.register_forward_hook(functools.partial(_go, home, None), always_call=True)
    return model


def _go(home: dict[nn.Parameter, Tensor], device: torch.device | None, *_: Any) -> None:
    for weight, values in home.items():
        weight.data = values if device is None else values.to(device, copy=True)


def _bytes_of(module: nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())
