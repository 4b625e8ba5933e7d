"""A training job's sequences: those to train on, those to score, and the order of the steps."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from megaplug.config import DataConfig, TrainConfig
from megaplug.data.batches import Batch, micro_batches, packed_micro_batches, shuffled_steps
from megaplug.data.corpus import History
from megaplug.data.mixing import mixed_steps
from megaplug.data.packing import Packs
from megaplug.data.sequences import Scored, TokenSequence, TokenSequences, count_targets


def pools_of(train: TokenSequences, config: DataConfig) -> list[Sequence[Any]]:
    """What the steps draw from: sequences or packs, and with weights one pool for each source."""
    parts = list(train.by_source().values()) if len(config.weights) > 1 else [train]
    return [Packs(part, config.seq_len) if config.packing else part for part in parts]


@dataclass(frozen=True)
class TrainingData:
    train: TokenSequences
    eval: Scored
    config: DataConfig
    pools: list[Sequence[Any]]
    weights: Sequence[float]  # of the pools, if there are several
    overlaps: dict[str, float]  # by source, the share of its scored tokens that is trained on too
    history: History  # what the model will have been trained on

    @property
    def size(self) -> int:
        """The sequences in an epoch, which may be packed ones."""
        return sum(map(len, self.pools))

    @property
    def overlap(self) -> float:
        shares = (
            share * count_targets(self.eval.by_source[n]) for n, share in self.overlaps.items()
        )
        return sum(shares) / max(1, count_targets(self.eval))

    def with_more(self, sequences: list[TokenSequence]) -> "TrainingData":
        """Adds sequences of full length. In a mixture too, they get the share that they make up."""
        if not sequences:
            return self
        train, weights, first = self.train.with_more(sequences), self.weights, self.pools[0]
        if weights:
            more = [[one] for one in sequences] if self.config.packing else sequences
            pools, weights = [*self.pools, more], [*weights, sum(weights) * len(more) / self.size]
        else:
            pools = [first.with_more(train) if isinstance(first, Packs) else train]
        return dataclasses.replace(self, train=train, pools=pools, weights=weights)

    def steps(
        self, config: TrainConfig, micro_batch_size: int, done: int, device: torch.device
    ) -> Iterator[list[Batch]]:
        """This rank's micro-batches for each step, after the first `done` sequences."""
        order, seq_len = (config.batch_size, config.seed, done), self.config.seq_len
        steps = (
            mixed_steps(self.pools, self.weights, *order)
            if self.weights
            else shuffled_steps(self.pools[0], *order)
        )
        for drawn in steps:
            if self.config.packing:
                yield packed_micro_batches(drawn, micro_batch_size, seq_len, device)
            else:
                yield micro_batches(drawn, micro_batch_size, device, seq_len)
