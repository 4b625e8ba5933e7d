"""Which keys each query of native-sparse attention sees.

A document is cut into blocks from its own start, so where it lies in its row changes nothing. A
query sees the first block, the blocks of its window, and the best of those in between. To score
them, each head takes a softmax over the means of short runs of keys. A block gets the weight of all
its runs, from all the heads that share its keys. This is InfLLM-v2's design (Zhao et al., 2025).

A *slot* is a block-sized stretch of the row. At most one whole block begins in each, and is known
by that slot's number. `starts` has, for each token, the place where its document begins.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

NO_BLOCK = -1


class Pattern(NamedTuple):
    block_size: int = 128
    window: int = 4096  # tokens, in whole blocks, of which the last is the query's own
    blocks: int = 15  # that are chosen
    pool_size: int = 16  # keys in a run

    @property
    def dense_length(self) -> int:
        """So many tokens of a document have no more earlier blocks than they may see."""
        return self.window + (self.blocks + 1) * self.block_size

    def pairs_in(self, lengths: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
        """About how many scores a head computes in documents of these lengths."""
        pairs: npt.NDArray[np.float64] = lengths**2 - (lengths - self.dense_length).clip(0) ** 2
        return pairs / 2


def window_starts(starts: Tensor, pattern: Pattern) -> Tensor:
    """For each token, the first key of the unbroken stretch that it sees."""
    depths = torch.arange(starts.shape[-1], device=starts.device, dtype=starts.dtype) - starts
    block_ends = starts + depths - depths % pattern.block_size + pattern.block_size
    return torch.where(depths < pattern.dense_length, starts, block_ends - pattern.window)


def block_starts(starts: Tensor, block_size: int) -> Tensor:
    """(slots,) of one row. A whole block that begins in a slot has that slot's last token."""
    offsets = starts[block_size - 1 :: block_size] % block_size
    return offsets + block_size * torch.arange(len(offsets), device=starts.device).to(starts.dtype)


def reference_scores(
    query: Tensor, pooled: Tensor, lows: Tensor, highs: Tensor, slots: int, scale: float
) -> Tensor:
    """(queries, key heads, slots). Each query's candidates are from its low to before its high, and
    other slots score -1."""
    grouped, pooled = query.unflatten(1, (pooled.shape[2], -1)).float(), pooled[:, :slots].float()
    logits = torch.einsum("qhgd,rshd->qhgrs", grouped, pooled) * scale
    numbers = torch.arange(slots, device=query.device)
    outside = ((numbers < lows[:, None]) | (numbers >= highs[:, None]))[:, None]
    weights = logits.masked_fill_(outside[:, :, None, None], -torch.inf).flatten(3).softmax(3)
    return weights.view_as(logits).sum((2, 3)).masked_fill_(outside, -1)


def reference_best(scores: Tensor, count: int) -> Tensor:
    return scores.topk(count).indices.int()


class Chooser:
    """Chooses for one row, whose keys are (seq, key heads, size)."""

    def __init__(self, key: Tensor, starts: Tensor, pattern: Pattern) -> None:
        size, self._pattern = pattern.block_size, pattern
        self.block_starts = block_starts(starts, size)
        # A block that runs past its document is never a candidate, so its means do not matter.
        places = self.block_starts[:, None] + torch.arange(size, device=key.device)
        runs = key[places.clamp_(max=len(key) - 1)].unflatten(1, (-1, pattern.pool_size))
        self._pooled = runs.mean(2).transpose(0, 1).contiguous()  # (runs, slots, key heads, size)
        self._lows, self._highs = starts // size + 1, window_starts(starts, pattern) // size

    def choose(
        self,
        query: Tensor,
        span: slice,
        scale: float,
        score: Callable[..., Tensor] = reference_scores,
        best_of: Callable[[Tensor, int], Tensor] = reference_best,
    ) -> Tensor:
        """(queries, key heads, 1 + blocks) slots for a span of the row's queries. One that sees its
        whole document anyway gets NO_BLOCK."""
        lows, highs, pattern = self._lows[span], self._highs[span], self._pattern
        slots = min(span.stop // pattern.block_size, len(self.block_starts))
        chosen = [(lows - 1).int()[:, None, None].expand(-1, self._pooled.shape[2], 1)]
        if pattern.blocks:
            scores = score(query[span], self._pooled, lows, highs, slots, scale)
            chosen.append(best_of(scores, pattern.blocks))
        return torch.cat(chosen, 2).masked_fill_((highs < lows)[:, None, None], NO_BLOCK)


def spans_of(start: int, stop: int, most: int) -> list[slice]:
    """As few as have at most so many tokens, and of even sizes."""
    count = -(-(stop - start) // most)
    cuts = [start + (stop - start) * number // count for number in range(count)]
    return [slice(*ends) for ends in zip(cuts, [*cuts[1:], stop], strict=False)]
