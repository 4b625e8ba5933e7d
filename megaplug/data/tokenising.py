"""Turns documents into tokens, a bounded batch at a time, on the tokenizer's own threads."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from megaplug.data.chats import Span, Template
from megaplug.data.documents import Chat, Document, Pair, Text
from megaplug.data.rows import Row

PIECE_CHARS, CONTEXT_CHARS, MOST_CUTS_TRIED = 2**16, 256, 40
BATCH_CHARS, BATCH_PIECES = 2**20, 2**12
_BEFORE_SPACE, _BETWEEN_WORDS = re.compile(r"(?<=\S) (?=\S)"), re.compile(r"\b|(?<=\n)\S")


@dataclass
class _Piece:
    """A document, or a part of a long text."""

    text: str
    context: str = ""  # is tokenised before it, and then dropped
    taught: list[Span] | None = None  # None for all of it
    opening: list[int] = field(default_factory=list)
    closing: list[int] = field(default_factory=list)
    ends_text: bool = False  # whether the end-of-text token must follow
    digest: int | None = None  # the document's, on its last piece


def tokenised(documents: Iterable[Document], tokenizer: Any) -> Iterator[tuple[Row, int | None]]:
    """Each document's tokens, in one or more runs. The last comes with its `digest_of`."""
    batch: list[_Piece] = []
    size = 0
    for piece in _pieces(documents, tokenizer):
        batch.append(piece)
        if (size := size + len(piece.text)) >= BATCH_CHARS or len(batch) >= BATCH_PIECES:
            yield from _encoded(batch, tokenizer)
            batch, size = [], 0
    if batch:
        yield from _encoded(batch, tokenizer)


def digest_of(parts: Iterable[str]) -> int:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part.encode())
    return _number(hasher)


def cut(parts: Iterable[str], is_clean: Callable[[str, str], bool]) -> Iterator[str]:
    """The same text in pieces of about PIECE_CHARS, cut if possible where `is_clean` agrees."""
    held = ""
    for part in parts:
        held, start = held + part, 0
        while len(held) - start >= 2 * PIECE_CHARS:
            first, last = start + PIECE_CHARS, start + 2 * PIECE_CHARS - CONTEXT_CHARS
            places = (
                found.start()
                for pattern in (_BEFORE_SPACE, _BETWEEN_WORDS)
                for _, found in zip(
                    range(MOST_CUTS_TRIED), pattern.finditer(held, first, last), strict=False
                )
            )
            clean = (
                at
                for at in places
                if is_clean(held[at - CONTEXT_CHARS : at], held[at : at + CONTEXT_CHARS])
            )
            end = next(clean, first)
            yield held[start:end]
            start = end
        held = held[start:]
    yield held


def _pieces(documents: Iterable[Document], tokenizer: Any) -> Iterator[_Piece]:
    template, (opening, closing) = Template(tokenizer), _added_around(tokenizer)

    def is_clean(before: str, after: str) -> bool:
        alone, joined = _ids(tokenizer, [before, before + after])
        return joined[: len(alone)] == alone

    for document in documents:
        if isinstance(document, Chat):
            text, spans, open_ended = template.written(document)
            digest = digest_of([json.dumps(document.messages, sort_keys=True, default=str)])
            yield _Piece(text, taught=spans, ends_text=open_ended, digest=digest)
        elif isinstance(document, Pair):
            text = document.prompt + document.completion
            taught = [(len(document.prompt), len(text))]
            yield _Piece(text, "", taught, opening, closing, True, digest_of([text]))
        else:
            yield from _text_pieces(document, opening, closing, is_clean)


def _text_pieces(
    text: Text, opening: list[int], closing: list[int], is_clean: Callable[[str, str], bool]
) -> Iterator[_Piece]:
    hasher, last = hashlib.sha256(), None
    for part in cut(text.parts, is_clean):
        hasher.update(part.encode())
        if last is None:
            last = _Piece(part, opening=opening)
            continue
        yield last
        context = last.text[-CONTEXT_CHARS:]
        last = _Piece(part, context if is_clean(context, part[:CONTEXT_CHARS]) else "")
    assert last is not None
    last.closing, last.ends_text, last.digest = closing, True, _number(hasher)
    yield last


def _encoded(batch: list[_Piece], tokenizer: Any) -> Iterator[tuple[Row, int | None]]:
    encoded = tokenizer(
        [piece.context + piece.text for piece in batch],
        add_special_tokens=False,
        return_attention_mask=False,
        return_offsets_mapping=any(piece.taught is not None for piece in batch),
        verbose=False,
    )
    end = tokenizer.eos_token_id
    for at, (piece, ids) in enumerate(zip(batch, encoded["input_ids"], strict=True)):
        ids = ids[len(_ids(tokenizer, [piece.context])[0]) :] if piece.context else ids
        ends = piece.ends_text and end is not None and (ids[-1:] + piece.closing)[-1:] != [end]
        tokens = np.array(piece.opening + ids + piece.closing + [end] * ends, np.int32)
        if piece.taught is not None:
            starts, stops = np.array(encoded["offset_mapping"][at]).reshape(-1, 2).T
            taught = np.zeros(len(ids), bool)
            for start, stop in piece.taught:
                taught |= (stops > start) & (starts < stop)
            body = tokens[len(piece.opening) :][: len(ids)]
            np.invert(body, out=body, where=~taught)
            tokens[: len(piece.opening)] ^= -1
        yield tokens, piece.digest


def _added_around(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before and after any text."""
    bare, whole = _ids(tokenizer, ["a"])[0], tokenizer("a")["input_ids"]
    start = next(at for at in range(len(whole) + 1) if whole[at : at + len(bare)] == bare)
    return whole[:start], whole[start + len(bare) :]


def _ids(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    ids: list[list[int]] = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    return ids


def _number(hasher: Any) -> int:
    return int.from_bytes(hasher.digest()[:8])
