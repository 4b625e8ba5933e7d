"""How much of the text that is scored lies in the training text too.

The scored rows are cut into passages, and each is looked for at every position of the training
tokens. A polynomial hash from running sums gives any stretch's hash at once, so that takes one
pass, in bounded memory. Prompts' tokens are stored inverted, so only learned text matches.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from megaplug.data.rows import Row, Rows, count_targets, hash_of

PASSAGE_TOKENS = 48  # long enough that stock phrases are not found by chance
ANCHOR_TOKENS = 8  # the shortest passage. Only where one's start is found is the rest compared.
FIRST_WORD_TOKENS = 6
_PIECE_TOKENS, _TABLE_BITS = 2**18, 22
_BASE, _SEPARATOR = 0x9E3779B97F4A7C15, np.iinfo(np.int32).min


def overlap_share(scored: Sequence[Row], train: Rows) -> float:
    """The share of the targets that are in a row or a passage that `train` has too."""
    repeated = np.isin(np.array([*map(hash_of, scored)], np.uint64), train.table["hash"])
    others = (row for row, same in zip(scored, repeated, strict=True) if not same)
    passages = [passage for row in others for passage in _passages(row)]
    found = _found([tokens for tokens, _ in passages], train)
    targets = sum(weight for (_, weight), hit in zip(passages, found, strict=True) if hit)
    targets += count_targets([row for row, same in zip(scored, repeated, strict=True) if same])
    return targets / max(1, count_targets(scored))


def _passages(row: Row) -> Iterator[tuple[Row, float]]:
    """Each with the number of targets that it stands for.

    A text's ends have other tokens inside a longer one, so they are left off. A short reply is no
    passage: the same answer to another question is no overlap.
    """
    prompts = np.flatnonzero(row < 0)
    for run in np.split(row, prompts[np.diff(prompts, append=-1) != 1]):
        learned = run[run >= 0]
        inner = learned[min(FIRST_WORD_TOKENS, len(learned) // 4) : -1]
        if len(inner) >= (PASSAGE_TOKENS if len(prompts) else ANCHOR_TOKENS):
            starts = range(0, max(1, len(inner) - PASSAGE_TOKENS + 1), PASSAGE_TOKENS)
            weight = (len(learned) - (not len(prompts))) / len(starts)
            yield from ((inner[start : start + PASSAGE_TOKENS], weight) for start in starts)


def _found(passages: list[Row], train: Rows) -> Any:
    if not passages:
        return []
    powers = np.cumprod(np.full(_PIECE_TOKENS, _BASE, np.uint64))
    inverses = np.cumprod(np.full(_PIECE_TOKENS, pow(_BASE, -1, 2**64), np.uint64))

    def hash_from_start(tokens: Row) -> Any:
        return (tokens.astype(np.uint64) * powers[: len(tokens)]).sum(keepdims=True)

    wanted = np.concatenate([*map(hash_from_start, passages)])
    anchors = np.concatenate([hash_from_start(one[:ANCHOR_TOKENS]) for one in passages])
    # By an anchor's first bits, a bit for each length of passage that may start there.
    lengths, shift = np.array([*map(len, passages)], np.uint64), np.uint64(64 - _TABLE_BITS)
    table = np.zeros(2**_TABLE_BITS, np.uint64)
    np.bitwise_or.at(table, anchors >> shift, np.uint64(1) << lengths)

    distinct, places = np.unique(wanted, return_inverse=True)
    seen = np.zeros(len(distinct), bool)
    for tokens in _joined(train.stretches(_PIECE_TOKENS // 2, PASSAGE_TOKENS)):
        terms = tokens.astype(np.uint64) * powers[: len(tokens)]
        sums = np.concatenate([np.zeros(1, np.uint64), terms.cumsum()])
        scales = inverses[: len(tokens)] * powers[:1]
        starts = sums[ANCHOR_TOKENS:] - sums[:-ANCHOR_TOKENS]
        bits = table[starts * scales[: len(starts)] >> shift]
        candidates = np.flatnonzero(bits)
        for length in np.unique(lengths):
            at = candidates[bits[candidates] >> length & np.uint64(1) == 1]
            at = at[at + int(length) < len(sums)]
            hashes = (sums[at + int(length)] - sums[at]) * scales[at]
            nearest = np.searchsorted(distinct, hashes).clip(max=len(distinct) - 1)
            seen[nearest[distinct[nearest] == hashes]] = True
    return seen[places]


def _joined(stretches: Iterable[Row]) -> Iterator[Row]:
    """Short ones are searched together, with a token between them that no text has."""
    held: list[Row] = []
    size = 0
    for stretch in stretches:
        held += [stretch, np.array([_SEPARATOR], np.int32)]
        if (size := size + len(stretch) + 1) >= _PIECE_TOKENS // 2:
            yield np.concatenate(held)
            held, size = [], 0
    if held:
        yield np.concatenate(held)
