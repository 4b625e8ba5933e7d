"""What decoding and training share in turning a step into a CUDA graph."""

import functools
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

Result = TypeVar("Result")


@functools.cache
def _stream_of(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # one for all calls, since each keeps memory of its own


@contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """Runs on a stream of our own, since the default stream cannot be captured."""
    stream = _stream_of(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            yield
    finally:
        torch.cuda.current_stream(device).wait_stream(stream)


def rehearse(step: Callable[[], Result]) -> tuple[Result, bool]:
    """Runs a step, and also returns whether it could be captured.

    It cannot if the host waits for the device in it, as for dynamic RoPE, or draws random numbers,
    as for LayerDrop: a graph would repeat the host's one decision for ever.
    """
    mode, random_state = torch.cuda.get_sync_debug_mode(), _host_random_state()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    waits = any("called a synchronizing" in str(warning.message) for warning in caught)
    return result, not waits and random_state == _host_random_state()


def _host_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))


def capture(step: Callable[[], Result], pool: Any = None) -> tuple[Result, torch.cuda.CUDAGraph]:
    """Records a step's kernels without running them. Its result's tensors are filled by a replay.

    Graphs that never run at the same time can share the memory of one `pool`.
    """
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        return step(), graph
    finally:
        graph.capture_end()
