"""Deals rows out to steps, ranks and micro-batches."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from megaplug import ranks
from megaplug.data.rows import Row

Batch = dict[str, Tensor]

NO_TARGET = -100
LENGTH_STEP = 64  # few distinct lengths, so that attention kernels plan few times


def shuffled_steps(rows: Sequence[Row], batch_size: int, seed: int) -> Iterator[list[Row]]:
    """Each step's rows, without end, reshuffled every epoch. They are the same on every rank."""
    order = itertools.chain.from_iterable(
        np.random.default_rng([seed, epoch]).permutation(len(rows)) for epoch in itertools.count()
    )
    while True:
        yield [rows[index] for index in itertools.islice(order, batch_size)]


def micro_batches(rows: Sequence[Row], size: int, device: torch.device) -> list[Batch]:
    """This rank's share of `rows`, in batches of at most `size`.

    Every rank gets the same number of batches, padded if need be, since each forward pass of a
    sharded model is a collective.
    """
    per_rank = -(-len(rows) // ranks.world_size())
    mine = list(rows[ranks.rank() * per_rank :][:per_rank])
    mine += [np.empty(0, dtype=np.int32)] * (per_rank - len(mine))
    longest = max(map(len, rows), default=0)
    return [
        _collate(mine[start : start + size], longest, device) for start in range(0, per_rank, size)
    ]


def _collate(rows: Sequence[Row], longest: int, device: torch.device) -> Batch:
    """Padding is told by position, never by token id, so a real end-of-text stays a target."""
    needed = max(1, *map(len, rows))
    width = min(longest, -(-needed // LENGTH_STEP) * LENGTH_STEP)
    labels = torch.full((len(rows), width), NO_TARGET)
    for index, row in enumerate(rows):
        labels[index, : len(row)] = torch.from_numpy(row)
    batch = {"input_ids": labels.clamp(min=0), "labels": labels}
    if (labels == NO_TARGET).any():  # without a mask, attention takes its faster causal path
        batch["attention_mask"] = (labels != NO_TARGET).long()
    return {name: tensor.to(device) for name, tensor in batch.items()}
