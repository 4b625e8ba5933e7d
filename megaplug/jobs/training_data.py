"""A training job's sequences: those to train on, those to score, and the order of the steps."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from megaplug.config import TrainConfig
from megaplug.data.batches import Batch, micro_batches, packed_micro_batches, shuffled_steps
from megaplug.data.corpus import History
from megaplug.data.packing import Packs
from megaplug.data.sequences import TokenSequence, TokenSequences


@dataclass(frozen=True)
class TrainingData:
    train: TokenSequences
    eval: list[TokenSequence]
    seq_len: int
    packs: Packs | None  # the training sequences, if they are packed
    overlap: float  # the share of the scored tokens that are in the training text too
    history: History  # what the model will have been trained on

    def with_more(self, sequences: list[TokenSequence]) -> "TrainingData":
        if not sequences:
            return self
        train = self.train.with_more(sequences)
        return dataclasses.replace(
            self, train=train, packs=self.packs and self.packs.with_more(train)
        )

    def steps(
        self, config: TrainConfig, micro_batch_size: int, done: int, device: torch.device
    ) -> Iterator[list[Batch]]:
        """This rank's micro-batches for each step, after the first `done` sequences."""
        order = config.batch_size, config.seed, done
        if self.packs is None:
            for sequences in shuffled_steps(self.train, *order):
                yield micro_batches(sequences, micro_batch_size, device, self.seq_len)
        else:
            for packs in shuffled_steps(self.packs, *order):
                yield packed_micro_batches(packs, micro_batch_size, self.seq_len, device)
