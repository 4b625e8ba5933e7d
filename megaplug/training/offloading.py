"""Keeps the blocks' inputs on the host between the two passes. With activation checkpointing, they
are all that a block saves.

The copies run on a stream of their own. One input leaves while its block runs, and comes back while
the block after it is in its backward pass. A CUDA graph can capture all of that, since the host's
buffers never move.
"""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor


class Offloading:
    """Serves one model's blocks."""

    def __init__(self) -> None:
        self._stream: Any = None
        self._latest: _Input | None = None

    def around(self, forward: Callable[..., Any], is_last: bool) -> Callable[..., Any]:
        """The last block's input is needed again at once, so it stays."""
        buffers: list[Tensor] = []  # a graph may still use one that has become too small
        waiting: WeakSet[_Input] = WeakSet()  # for its backward pass, in the block's buffer

        def pack(place: tuple[int, int], has_gradient: bool, tensor: Tensor) -> Any:
            if place != (tensor.data_ptr(), tensor.numel()) or not tensor.is_contiguous():
                return tensor.detach()
            self._stream = self._stream or torch.get_device_module(tensor.device).Stream()
            earlier, self._latest = self._latest, None
            if earlier is not None:
                earlier.forget()
            if not has_gradient:
                # The earlier block has no backward pass to fetch its input for.
                earlier = None
            if is_last or waiting:
                return _Input(tensor.detach(), None, earlier, self._stream)
            if not buffers or len(buffers[-1]) < tensor.nbytes:
                size, pinned = 1 << (tensor.nbytes - 1).bit_length(), tensor.is_cuda
                buffers.append(
                    torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
                )
            home = buffers[-1][: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            self._latest = _Input(tensor.detach(), home, earlier, self._stream)
            waiting.add(self._latest)
            return self._latest

        def run(*args: Any, **kwargs: Any) -> Any:
            hidden = args[0] if args else kwargs["hidden_states"]
            packing = functools.partial(
                pack, (hidden.data_ptr(), hidden.numel()), hidden.requires_grad
            )
            with torch.autograd.graph.saved_tensors_hooks(packing, _unpack):
                return forward(*args, **kwargs)

        return run


class _Input:
    """One block's. Without a `home` on the host, it stays where it is."""

    def __init__(self, tensor: Tensor, home: Any, earlier: "_Input | None", stream: Any) -> None:
        self._tensor: Tensor | None = tensor
        self._device, self._home, self._earlier, self._stream = tensor.device, home, earlier, stream
        if home is not None:
            self._copy(home, tensor)

    def forget(self) -> None:
        self._wait()
        self._tensor = None

    def fetch(self) -> Tensor:
        if self._tensor is None:
            self._tensor = torch.empty_like(self._home, device=self._device)
            self._copy(self._tensor, self._home)
        return self._tensor

    def take(self) -> Tensor:
        tensor = self.fetch()
        self._wait()
        earlier, self._earlier = self._earlier, None
        if earlier is not None:
            earlier.fetch()
        return tensor

    def _copy(self, target: Tensor, source: Tensor) -> None:
        runtime = torch.get_device_module(self._device)
        self._stream.wait_stream(runtime.current_stream(self._device))
        with runtime.stream(self._stream):
            target.copy_(source, non_blocking=True)

    def _wait(self) -> None:
        if self._home is not None:
            runtime = torch.get_device_module(self._device)
            runtime.current_stream(self._device).wait_stream(self._stream)


def _unpack(saved: Any) -> Any:
    return saved.take() if isinstance(saved, _Input) else saved
