"""A job's training and held-out rows."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megaplug.config import DataConfig
from megaplug.data.readers import read_documents
from megaplug.data.rows import Row, count_targets, tokenise
from megaplug.errors import DataError

log = logging.getLogger(__name__)

NOTABLE_OVERLAP = 0.01  # a few short closing rows are alike in any corpus


@dataclass(frozen=True)
class Corpus:
    train: list[Row]
    held_out: list[Row]

    def scorable(self) -> list[Row]:
        if not self.held_out:
            raise DataError(
                "No text is held out to score. Set data.eval, a data.held_out_share above 0, "
                "or eval.enabled=false."
            )
        return self.held_out


def build_corpus(config: DataConfig, tokenizer: Any) -> Corpus:
    """Without `data.eval`, part of `data.train` is held out.

    That is so whether or not this run scores it, so that a later `eval` finds it unseen.
    """

    def rows(documents: Sequence[str]) -> list[Row]:
        return tokenise(documents, tokenizer, config.seq_len)

    documents = read_documents(config.train, "data.train", config.text_field)
    if config.eval is not None:
        held_out = read_documents(config.eval, "data.eval", config.text_field)
        corpus = Corpus(rows(documents), rows(held_out))
    elif config.held_out_share == 0:
        corpus = Corpus(rows(documents), [])
    elif chosen := held_out_documents(documents, config.held_out_share):
        corpus = Corpus(
            rows([text for text in documents if text not in chosen]),
            rows([text for text in documents if text in chosen]),
        )
    else:
        everything = rows(documents)
        cut = len(everything) - max(1, round(config.held_out_share * len(everything)))
        corpus = Corpus(everything[:cut], everything[cut:])
        log.info("Too few documents to hold out whole ones, so the end of the text is held out.")

    if not corpus.train:
        raise DataError(
            f"data.train: {config.train} is too short to both train on and hold a part out. "
            "Give more text, a smaller data.seq_len, other text as data.eval, "
            "or data.held_out_share=0 with eval.enabled=false."
        )
    seen = {row.tobytes() for row in corpus.train}
    repeated = count_targets([row for row in corpus.held_out if row.tobytes() in seen])
    if repeated > NOTABLE_OVERLAP * count_targets(corpus.held_out):
        log.warning("%d held-out tokens are in rows that the training text has too.", repeated)
    log.info(
        "Text: %s training tokens in %s rows, %s held-out tokens.",
        *(f"{n:,}" for n in (count_targets(corpus.train), len(corpus.train))),
        f"{count_targets(corpus.held_out):,}",
    )
    return corpus


def held_out_rows(config: DataConfig, tokenizer: Any) -> list[Row]:
    """The corpus's held-out part, without reading the training text where that is not needed."""
    if config.eval is None:
        return build_corpus(config, tokenizer).scorable()
    documents = read_documents(config.eval, "data.eval", config.text_field)
    return Corpus([], tokenise(documents, tokenizer, config.seq_len)).scorable()


def training_documents(config: DataConfig) -> list[str]:
    """The documents of `data.train` that are not held out whole."""
    documents = read_documents(config.train, "data.train", config.text_field)
    chosen = held_out_documents(documents, config.held_out_share if config.eval is None else 0)
    return [text for text in documents if text not in chosen]


def held_out_documents(documents: Sequence[str], share: float) -> set[str]:
    """Chosen by content, so seed and file order change nothing, and copies stay on one side."""
    distinct = sorted(set(documents), key=lambda text: hashlib.sha256(text.encode()).digest())
    return set(distinct[: int(share * len(distinct))])
