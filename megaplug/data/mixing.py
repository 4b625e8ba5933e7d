"""Mixes several sources by their weights, in an order that depends only on the seed."""

import heapq
import itertools
from collections.abc import Iterator, Sequence

from megaplug.data.batches import Item, shuffled_places


def mixed_steps(
    sources: Sequence[Sequence[Item]],
    weights: Sequence[float],
    batch_size: int,
    seed: int,
    sequences_done: int = 0,
) -> Iterator[list[Item]]:
    """Yields each step's sequences for ever. Each source is reshuffled when it runs out.

    The sources take turns, so every stretch of the run has nearly their shares.
    """
    turns = heapq.merge(*(_turns_of(at, weight) for at, weight in enumerate(weights)))
    done = [0] * len(sources)
    for _, at in itertools.islice(turns, sequences_done):
        done[at] += 1
    orders = [
        shuffled_places(len(source), [seed, at], done[at]) for at, source in enumerate(sources)
    ]
    while True:
        yield [sources[at][next(orders[at])] for _, at in itertools.islice(turns, batch_size)]


def _turns_of(source: int, weight: float) -> Iterator[tuple[float, int]]:
    return (((turn + 0.5) / weight, source) for turn in itertools.count())
