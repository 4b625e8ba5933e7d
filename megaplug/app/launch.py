"""Starts the ranks, or joins those that torchrun or `accelerate launch` has started."""

import os
import tempfile
from collections.abc import Callable
from multiprocessing.queues import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

from megaplug.errors import ConfigError, MegaplugError, TrainingError

Worker = Callable[[torch.device], None]


def launched_externally() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_first_process() -> bool:
    return not launched_externally() or int(os.environ["RANK"]) == 0


def count_ranks(nproc: int | None) -> int:
    if launched_externally():
        return int(os.environ["WORLD_SIZE"])
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if nproc is not None and 0 < gpus < nproc:
        raise ConfigError(
            f"parallel.nproc cannot be {nproc}. Allowed: at most the {gpus} visible GPUs."
        )
    return nproc or gpus or 1


def local_device(local_rank: int | None = None) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if local_rank is None:
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
    return torch.device("cuda", local_rank)


def launch(worker: Worker, world_size: int) -> None:
    """Calls `worker` once on every rank, inside a process group. A lone rank gets one too."""
    if launched_externally():
        _in_group(worker, local_device())
    elif world_size == 1:
        launch_alone(worker)
    else:
        _spawn(worker, world_size)


def launch_alone(worker: Worker) -> None:
    """Calls `worker` in a group of this process alone, whoever started it."""
    _in_group(
        worker,
        local_device(None if launched_externally() else 0),
        store=dist.HashStore(),
        rank=0,
        world_size=1,
    )


def leave_group() -> None:
    """From here on this process works alone, so it may use the cores of the ranks beside it."""
    if not launched_externally():
        torch.set_num_threads(torch.get_num_threads() * dist.get_world_size())
    dist.destroy_process_group()


def _in_group(worker: Worker, device: torch.device, **group: Any) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "gloo"
    if device.type == "cuda":  # callbacks add up on the CPU, where no queued step holds them up
        backend = "nccl" if group.get("world_size") == 1 else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, **group)
    try:
        worker(device)
    finally:
        if dist.is_initialized() and dist.get_world_size() == 1:
            leave_group()  # with more, the process exits: leaving could wait on the others


def _spawn(worker: Worker, world_size: int) -> None:
    errors = torch.multiprocessing.get_context("spawn").SimpleQueue()
    # The ranks meet through a file, so that no port can be taken.
    with tempfile.TemporaryDirectory(prefix="megaplug-") as folder:
        arguments = (worker, world_size, os.path.join(folder, "store"), errors)
        try:
            torch.multiprocessing.start_processes(_rank_main, arguments, nprocs=world_size)
        except (
            torch.multiprocessing.ProcessExitedException,
            torch.multiprocessing.ProcessRaisedException,
        ) as failure:
            error = (
                TrainingError(f"A rank has failed. {failure}") if errors.empty() else errors.get()
            )
            raise error from None


def _rank_main(
    rank: int, worker: Worker, world_size: int, store_path: str, errors: "SimpleQueue[Exception]"
) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // world_size))
    store = dist.FileStore(store_path, world_size)
    try:
        _in_group(worker, local_device(rank), store=store, rank=rank, world_size=world_size)
    except MegaplugError as error:
        errors.put(error)
        raise SystemExit(1) from None
