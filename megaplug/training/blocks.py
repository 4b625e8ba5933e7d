"""torch.compile and activation checkpointing, applied to each block from outside."""

import functools
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from megaplug.attachment.handle import Handle
from megaplug.gateskip.gathering import can_gather
from megaplug.gateskip.sampling import freezes
from megaplug.models.fast.compiling import compile_forward
from megaplug.models.fast.linears import bound_method
from megaplug.models.structure import find_blocks
from megaplug.training.offloading import Offloading


def prepare_blocks(
    handle: Handle,
    *,
    compile: bool,
    recompute: bool,
    fallback_to_eager: bool = False,
    offload: bool = False,
) -> None:
    """Changes the blocks before they are sharded. Passes without gradients run as they did.

    Activation checkpointing is compiled with the block, so that the second pass leaves out what the
    backward pass does not read, such as the last matmul. Hooks could not record what they see in
    there, so for a block with gates or routers it goes around the compiled function.
    """
    if compile:
        torch.compiler.reset()  # a sweep's earlier jobs would count against the recompile limit
        for frozen in handle.frozen_models:
            for block in find_blocks(frozen)[1]:
                block.forward = compile_forward(block.forward, fallback_to_eager=fallback_to_eager)
    lean = not handle.objective.options.fp8  # FP8 saves rounded copies, which cost a pass to redo
    decoder, blocks = find_blocks(handle.model)
    for name, norm in decoder.named_children():
        if compile and "norm" in name:
            norm.forward = _by_mode(
                compile_forward(norm.forward, lean, fallback_to_eager), norm.forward
            )
    gates = handle.gates
    gathers = gates is not None and freezes(gates.config) and any(map(can_gather, gates.branches))
    offloading = Offloading()
    for block in blocks if compile or recompute else ():
        training, is_watched = block.forward, _has_hooks_inside(block)
        if recompute and not is_watched:
            training = bound_method(_recomputed, block)
        if compile:
            training = compile_forward(training, lean, fallback_to_eager, gathers=gathers)
        if recompute and is_watched:
            training = functools.partial(checkpoint, training, use_reentrant=False)
        if offload:
            training = offloading.around(training, is_last=block is blocks[-1])
        block.forward = _by_mode(training, block.forward)


def _has_hooks_inside(block: nn.Module) -> bool:
    parts = (part for part in block.modules() if part is not block)
    return "forward" in vars(block) or any(p._forward_hooks or p._forward_pre_hooks for p in parts)


def _recomputed(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(type(block).forward, block, *args, use_reentrant=False, **kwargs)


def _by_mode(with_gradients: Any, without: Any) -> Any:
    @functools.wraps(without)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return (with_gradients if torch.is_grad_enabled() else without)(*args, **kwargs)

    return forward
