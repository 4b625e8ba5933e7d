"""FSDP2, applied the same way on one rank and on many."""

import functools
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter

from megaplug import ranks
from megaplug.gateskip.gates import gates_of
from megaplug.models.routers import find_routers
from megaplug.models.structure import find_blocks


def shard(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Shards an attached fp32 model onto `device`, to compute in `dtype`.

    The embedding and head stay in the root unit. They may be one tied weight, and the chunked loss
    needs the head gathered while the root's forward runs.
    """
    mesh = init_device_mesh(device.type, (ranks.world_size(),))
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    if (gates := gates_of(model)) is not None:
        fully_shard(gates, mesh=mesh, reshard_after_forward=False)  # no policy, so they stay fp32
    # Selection biases stay whole and fp32 on every rank. FSDP would cast them with their block.
    biases = {r.bias for r in find_routers(model) if isinstance(r.bias, nn.Parameter)}
    for bias in biases:
        bias.data = bias.data.to(device)
    unit = functools.partial(fully_shard, mesh=mesh, mp_policy=policy, ignored_params=biases)
    for block in find_blocks(model)[1]:
        unit(block, reshard_after_forward=mesh.size() > 1)
    unit(model, reshard_after_forward=False)
    if mesh.size() == 1:
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.set_custom_reduce_scatter(_LoneReduction())


class _LoneReduction(DefaultReduceScatter):
    """On one rank FSDP reduces by copying its input buffer to its output buffer. It asks for them
    in that order, and given the same one twice it copies nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._input: torch.Tensor | None = None

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if (buffer := self._input) is None:
            self._input = super().allocate(size, dtype=dtype, device=device)
            return self._input
        self._input = None
        if buffer.is_cuda:  # the output is used on another stream than the input was made on
            buffer.record_stream(torch.cuda.current_stream(device))
        return buffer
