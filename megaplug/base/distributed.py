"""This process's place among the ranks. Without a process group it is rank 0 of 1."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megaplug.errors import MegaplugError

Result = TypeVar("Result")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def all_reduce_sum(values: torch.Tensor) -> torch.Tensor:
    """The sum of `values` over all ranks. Every rank must call it."""
    if world_size() == 1:
        return values
    total = values.clone()
    dist.all_reduce(total, group=_host_group() if total.is_cpu else None)
    return total


def all_gather(values: Sequence[float]) -> list[list[float]]:
    """Every rank's values, exchanged on the CPU. Every rank must call it."""
    rows = torch.zeros(world_size(), len(values), dtype=torch.float64, device="cpu")
    rows[rank()] = rows.new_tensor(values)
    return all_reduce_sum(rows).tolist()


def all_reduce_max(values: Sequence[int]) -> list[int]:
    """Each value's highest over all ranks, found on the CPU. Every rank must call it."""
    found = torch.tensor(values, dtype=torch.int64, device="cpu")
    if world_size() > 1:
        dist.all_reduce(found, dist.ReduceOp.MAX, _host_group())
    return found.tolist()


def all_reduce_min(value: int) -> int:
    """The lowest over all ranks. Every rank must call it."""
    return -all_reduce_max([-value])[0]


def broadcast(work: Callable[[], Result], group: Any = None) -> Result:
    """Rank 0 does the work, and every rank gets its result or its error. All must call it."""
    if world_size() == 1:
        return work()
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except MegaplugError as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, 0, group or _host_group(), torch.device("cpu"))
    if outcome[1] is not None:
        raise outcome[1]
    result: Result = outcome[0]
    return result


def _host_group() -> Any:
    """For tensors on the CPU: the default group, unless that is a user's of NCCL alone."""
    return None if "cpu:" in dist.get_backend_config() else _gloo_beside(dist.group.WORLD)


@functools.lru_cache(maxsize=1)
def _gloo_beside(_: Any) -> Any:
    return dist.new_group(backend="gloo")
