"""Perplexity, as the model would run at inference."""

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from megaplug.attachment.handle import Handle
from megaplug.base import distributed
from megaplug.data.batches import Batch
from megaplug.losses.normalisation import targets_of
from megaplug.models.fast import backends
from megaplug.models.modes import evaluating
from megaplug.moe.balance import LoadBalancing
from megaplug.moe.loads import Loads


@dataclass(frozen=True)
class Score:
    perplexity: float
    tokens: int
    kept: float  # the share of skippable FLOPs
    expert_loads: Loads = field(default_factory=dict)
    by_source: dict[str, float] = field(default_factory=dict)  # the perplexities in a mixture

    @property
    def loss(self) -> float:
        return math.log(self.perplexity)

    def named(self, key: str) -> dict[str, float]:
        """The perplexity as a metric, and each source's below it."""
        return {key: self.perplexity, **{f"{key}/{n}": own for n, own in self.by_source.items()}}


def score(handle: Handle, batches: Sequence[Batch]) -> Score:
    """Scores an attached model on all ranks' batches. Every rank must call it."""
    return score_sources(handle, {"": batches})


def score_sources(handle: Handle, sources: Mapping[str, Sequence[Batch]]) -> Score:
    """The same for batches by the name of their source, which is empty outside a mixture."""
    model, gates, balancing = handle.model, handle.gates, handle.find(LoadBalancing)
    counter = balancing.counter if balancing else None
    no_loads: Loads = {}
    sums = []
    with (
        evaluating(model),
        backends.right_padded(model),
        gates.measuring() if gates else nullcontext() as stats,
        counter.measuring() if counter else nullcontext(no_loads) as loads,
    ):
        for batch in itertools.chain(*sources.values()):
            model(**batch, use_cache=False)
            targets = (targets_of(batch) >= 0).sum()
            sums.append(torch.stack([handle.objective.token_losses.double().sum(), targets]))
    parts = torch.stack(sums).split([len(batches) for batches in sources.values()])
    totals = distributed.all_reduce_sum(torch.stack([part.sum(0) for part in parts]))
    each = zip(sources, (totals[:, 0] / totals[:, 1]).exp().tolist(), strict=True)
    (loss, tokens), kept = totals.sum(0), stats.kept() if stats else 1.0
    by_source = {name: perplexity for name, perplexity in each if name}
    return Score(float((loss / tokens).exp()), int(tokens), kept, loads, by_source)
