"""Deals sequences out to steps, ranks and micro-batches."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from megaplug.base import distributed
from megaplug.base.async_copy import to_device
from megaplug.data.packing import Pack
from megaplug.data.sequences import TokenSequence, count_targets, evenly_spaced, ids_of

Batch = dict[str, Any]
Item = TypeVar("Item")

NO_TARGET = -100
LENGTH_STEP = 64  # few distinct lengths, so that attention kernels plan few times
TARGET_BUCKETS = 8


def shuffled_steps(
    sequences: Sequence[Item], batch_size: int, seed: int, sequences_done: int = 0
) -> Iterator[list[Item]]:
    """Yields each step's sequences for ever, reshuffled every epoch, and alike on all ranks."""
    order = shuffled_places(len(sequences), [seed], sequences_done)
    while True:
        yield [sequences[index] for index in itertools.islice(order, batch_size)]


def shuffled_places(count: int, seed: list[int], done: int) -> Iterator[int]:
    """One order of `range(count)` after another, less the first `done` places."""
    first, within = divmod(done, count)
    for epoch in itertools.count(first):
        yield from np.random.default_rng([*seed, epoch]).permutation(count)[within:]
        within = 0


def micro_batches(
    sequences: Sequence[TokenSequence], size: int, device: torch.device, seq_len: int = 0
) -> list[Batch]:
    """This rank's share of `sequences`, in batches of at most `size`.

    On a GPU, widths are rounded up as far as `seq_len`, so that steps repeat their shapes.
    """
    longest = max([*map(len, sequences), 0 if device.type == "cpu" else seq_len])
    batches = []
    for packs in _split_for_rank([[sequence] for sequence in sequences], size):
        needed = max((len(sequence) for pack in packs for sequence in pack), default=1)
        width = min(longest, -(-needed // LENGTH_STEP) * LENGTH_STEP)
        batches.append(_collate(packs, width, device))
    return batches


def own_micro_batches(
    sequences: Sequence[TokenSequence], size: int, device: torch.device
) -> list[Batch]:
    """All of `sequences`, for work that one rank does alone."""
    groups = (sequences[start : start + size] for start in range(0, len(sequences), size))
    return [_collate([[one] for one in group], max(map(len, group)), device) for group in groups]


def packed_micro_batches(
    packs: Sequence[Pack], size: int, seq_len: int, device: torch.device
) -> list[Batch]:
    """This rank's share of `packs`. Only `backends.PACKED` attention keeps documents apart."""
    batches = []
    for share in _split_for_rank(packs, size):
        # A pack's padding is one more document.
        lengths = [
            n for pack in share for n in (*map(len, pack), seq_len - sum(map(len, pack))) if n
        ]
        positions = torch.from_numpy(np.concatenate([np.arange(n) for n in lengths]))
        bounds = to_device(torch.tensor([0, *itertools.accumulate(lengths)]).int(), device)
        torch._dynamo.maybe_mark_dynamic(bounds, 0)  # or the second batch would compile anew
        places = {"position_ids": to_device(positions.view(-1, seq_len), device)}
        batches.append(_collate(share, seq_len, device) | places | {"cu_seq_lens_q": bounds})
    return batches


def sample_batch(
    sequences: Sequence[TokenSequence], tokens: int, device: torch.device, length: int
) -> Batch:
    """A batch of about `tokens` from sequence starts all over the text, alike on all ranks."""
    typical = max(min(length, len(sequence)) for sequence in evenly_spaced(sequences, 4))
    starts = evenly_spaced(sequences, max(1, tokens // max(typical, LENGTH_STEP)))
    width = min(length, max(map(len, starts)))
    return _collate([[sequence[:width]] for sequence in starts], width, device)


def bucketed(batch: Batch) -> Batch:
    """The same batch, with its counts of targets and of documents rounded up to one of a few.

    The loss then also computes some tokens whose weight is zero. The added documents are empty.
    """
    rounded = dict(batch)
    if count := batch.get("counted_labels"):
        step = -(-batch["labels"].numel() // TARGET_BUCKETS)
        rounded["counted_labels"] = -(-count // step) * step
    if (bounds := batch.get("cu_seq_lens_q")) is not None:
        missing = 2 ** (len(bounds) - 1).bit_length() - len(bounds)
        rounded["cu_seq_lens_q"] = torch.cat([bounds, bounds[-1:].expand(missing)])
        torch._dynamo.maybe_mark_dynamic(rounded["cu_seq_lens_q"], 0)
    return rounded


def without_labels(batch: Mapping[str, Any]) -> Batch:
    return {name: value for name, value in batch.items() if "labels" not in name}


def _split_for_rank(packs: Sequence[Pack], size: int) -> list[list[Pack]]:
    """Cuts this rank's share into micro-batches. Every rank gets as many, padded if need be, since
    each forward pass of a sharded model is a collective."""
    per_rank = -(-len(packs) // distributed.world_size())
    mine = list(packs[distributed.rank() * per_rank :][:per_rank])
    mine += [[]] * (per_rank - len(mine))
    return [mine[start : start + size] for start in range(0, per_rank, size)]


def _collate(packs: Sequence[Pack], width: int, device: torch.device) -> Batch:
    """Pads packs into a batch. Padding goes by position, so a real end-of-text stays a target."""
    ids, labels, mask = whole = np.zeros((3, len(packs), width), dtype=np.int64)
    labels[:] = NO_TARGET
    for row, pack in enumerate(packs):
        if pack:
            tokens = np.concatenate(pack)
            real = row, slice(len(tokens))
            ids[real], labels[real] = ids_of(tokens), np.where(tokens < 0, NO_TARGET, tokens)
            mask[real] = 1
    on_device = [to_device(torch.from_numpy(part), device) for part in whole]
    return {
        "input_ids": on_device[0],
        "labels": on_device[1],
        # Even if all ones: without it, transformers waits for the device to look for packs.
        "attention_mask": on_device[2],
        "counted_labels": sum(map(count_targets, packs)),
    }
