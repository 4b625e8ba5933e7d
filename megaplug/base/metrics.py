"""Metrics, recorded by name on the device and read later, so that no step waits for them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megaplug.base import distributed
from megaplug.base.async_copy import AsyncCopy
from megaplug.base.callback import Metrics

PendingMetrics = Callable[[], Metrics]  # calling it waits until the values have reached the host


class DeviceMetrics(NamedTuple):
    """Some of a step's metrics, while they are still tensors on the device.

    `read` gets each tensor as a number or a list, and returns the metrics. It must depend on
    nothing else that changes, since a captured step makes this once, for all of its replays.
    """

    tensors: Mapping[str, Tensor]
    read: Callable[[dict[str, Any]], Metrics] = dict


def pending(parts: Sequence[DeviceMetrics]) -> PendingMetrics:
    """Starts one copy to the host for all of their tensors."""
    tensors = [tensor for part in parts for tensor in part.tensors.values()]
    device = tensors[0].device
    copy = AsyncCopy(torch.cat([one.flatten().to(device, torch.float64) for one in tensors]))

    def read() -> Metrics:
        pieces = iter(copy.read().split([tensor.numel() for tensor in tensors]))
        metrics: Metrics = {}
        for part in parts:
            named = part.tensors.items()
            metrics |= part.read({name: next(pieces).view(t.shape).tolist() for name, t in named})
        return metrics

    return read


class MetricSums:
    """Adds values up over a step's micro-batches, and then over the ranks.

    The names are fixed at the start, because all ranks must reduce the same ones, even a rank that
    has had nothing to add.
    """

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        self._names, self._device = list(names), device
        self._sums: Tensor | None = None

    def add(self, values: Mapping[str, Tensor]) -> None:
        """A name that is left out counts as 0."""
        if unknown := values.keys() - self._names:
            raise KeyError(f"{min(unknown)} is not among the declared metrics, {self._names}")
        zero = next(iter(values.values())).new_zeros((), dtype=torch.float64)
        row = torch.stack([values.get(name, zero).detach().double() for name in self._names])
        self._sums, self._device = row if self._sums is None else self._sums + row, row.device

    def all_reduce(self) -> dict[str, Tensor]:
        """Returns the sums over all ranks, and starts again from 0. Every rank must call it."""
        sums, self._sums = self._sums, None
        if sums is None:
            sums = torch.zeros(len(self._names), dtype=torch.float64, device=self._device)
        return dict(zip(self._names, distributed.all_reduce_sum(sums).unbind(), strict=True))
