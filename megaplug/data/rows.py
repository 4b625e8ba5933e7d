"""Tokenises documents into rows. No row holds more than one document."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

Row = npt.NDArray[np.int32]

DOCUMENTS_AT_ONCE = 64


def tokenise(documents: Sequence[str], tokenizer: Any, seq_len: int) -> list[Row]:
    """Rows of at most `seq_len` tokens, each document closed by the end-of-text token.

    A row starts with the token that the one before it ended on. A row's first token is never a
    target, so this way every token but a document's first is one exactly once.
    """
    end = tokenizer.eos_token_id
    rows: list[Row] = []
    for first in range(0, len(documents), DOCUMENTS_AT_ONCE):
        group = list(documents[first : first + DOCUMENTS_AT_ONCE])
        for ids in tokenizer(group, return_attention_mask=False, verbose=False)["input_ids"]:
            closing = [] if end is None or ids[-1:] == [end] else [end]
            tokens = np.array(ids + closing, dtype=np.int32)
            starts = range(0, len(tokens) - 1, seq_len - 1)
            rows += [tokens[start : start + seq_len] for start in starts]
    return rows


def encode_opening(tokenizer: Any, text: str) -> list[int]:
    """The tokens of a text that is to go on, so without an end token that the tokenizer adds."""
    encoded = tokenizer(text, return_special_tokens_mask=True)
    ids: list[int] = encoded["input_ids"]
    closed = len(ids) > 1 and ids[-1] == tokenizer.eos_token_id
    return ids[:-1] if closed and encoded["special_tokens_mask"][-1] else ids


def spread(rows: Sequence[Row], count: int | None) -> list[Row]:
    """At most `count` rows, evenly spaced so that they cover all the documents."""
    if count is None or count >= len(rows):
        return list(rows)
    return [rows[(2 * index + 1) * len(rows) // (2 * count)] for index in range(count)]


def count_targets(rows: Sequence[Row]) -> int:
    return sum(len(row) - 1 for row in rows)
