"""FSDP2, applied the same way on one rank and on many."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

from megaplug.base import distributed
from megaplug.base.causal_lm import CausalLM
from megaplug.config import ParallelConfig
from megaplug.models.structure import find_blocks
from megaplug.models.technique import Technique


def mesh_of(device: torch.device, config: ParallelConfig) -> DeviceMesh:
    """Neighbouring ranks share a replica, so with one a node its weights stay in the node."""
    if config.replicas == 1:
        return init_device_mesh(device.type, (distributed.world_size(),))
    grid = torch.arange(distributed.world_size(), device="cpu").view(config.replicas, -1)
    groups = [  # those of init_device_mesh would not have our timeout
        dist.new_subgroups_by_enumeration(members.tolist(), config.timeout)[0]
        for members in (grid.T, grid)
    ]
    return DeviceMesh.from_group(groups, device.type, grid, mesh_dim_names=("replicate", "shard"))


def shard(
    model: CausalLM,
    techniques: Sequence[Technique],
    device: torch.device,
    dtype: torch.dtype,
    config: ParallelConfig | None = None,
    materialize: Callable[[nn.Module], None] = lambda _: None,
    spares_frozen: bool = False,
    frees_blocks: bool = False,
) -> None:
    """Shards a model with these `techniques` onto `device`, to compute in `dtype`.

    `materialize` gives a unit its weights just before it is sharded, so only one is ever whole.

    The embedding and head stay in the root unit. They may be one tied weight, and the chunked loss
    needs the head gathered while the root's forward runs. Only the blocks are ever offloaded.

    With `spares_frozen`, a lone rank keeps out of FSDP the frozen weights that are in `dtype`
    already. Gathering would only make a second copy of them. With `frees_blocks`, it drops each
    block's copy after the forward pass, as several ranks do.
    """
    config = config or ParallelConfig()
    mesh = mesh_of(device, config)
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    offload = CPUOffloadPolicy(device.type == "cuda") if config.cpu_offload else OffloadPolicy()
    frees_blocks = frees_blocks or mesh.shape[-1] > 1 or config.cpu_offload
    for unit in (unit for technique in techniques for unit in technique.fsdp_units()):
        fully_shard(unit, mesh=mesh, reshard_after_forward=False)  # no policy, so it stays fp32
    for unit in (*find_blocks(model)[1], model):
        materialize(unit)
        whole = {p for technique in techniques for p in technique.unsharded_parameters()}
        if spares_frozen and mesh.size() == 1 and not config.cpu_offload:
            whole |= {p for p in unit.parameters() if not p.requires_grad and p.dtype == dtype}
        for parameter in whole:
            if parameter.requires_grad:
                raise ValueError(
                    "An unsharded parameter cannot learn: nothing reduces its gradient."
                )
            parameter.data = parameter.data if parameter.is_meta else parameter.data.to(device)
        fully_shard(
            unit,
            mesh=mesh,
            mp_policy=policy,
            ignored_params=whole,
            offload_policy=OffloadPolicy() if unit is model else offload,
            reshard_after_forward=unit is not model and frees_blocks,
        )
