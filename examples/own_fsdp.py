"""Your own `fully_shard`: torchrun --nproc-per-node 2 examples/own_fsdp.py"""

import os
from collections.abc import Iterator
from typing import Any

import addresses
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import megaplug  # +

GATES = {"mask_in_training": True, "budget_end": 0.8, "budget_warmup_steps": 3}  # +


def train(
    model: Any, rows: list[addresses.Batch], dtype: torch.dtype = torch.bfloat16
) -> Iterator[dict[str, float]]:
    handle = megaplug.attach(model, gateskip=GATES, chunk_loss={}, throttle={})  # +
    fully_shard(handle.gates)  # + with no policy, so that they stay fp32
    for unit in (*model.model.layers, model):
        fully_shard(unit, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    optimizer = torch.optim.AdamW(handle.parameter_groups(), lr=1e-4, weight_decay=0)  # ~
    mine = rows[dist.get_rank() :: dist.get_world_size()]
    for batch in torch.utils.data.DataLoader(mine, batch_size=8 // dist.get_world_size()):
        model(**{key: value.to(model.device) for key, value in batch.items()}).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield handle.end_step()  # +


if __name__ == "__main__":
    if gpu := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if gpu else "gloo")
    has_bf16 = gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.bfloat16 if has_bf16 else torch.float32  # emulated, a step can take minutes
    for metrics in train(*addresses.load(), dtype):
        if dist.get_rank() == 0:
            print(f"loss {metrics['train/loss']:.3f}, kept {metrics['gateskip/kept']:.2f}")
    dist.destroy_process_group()
