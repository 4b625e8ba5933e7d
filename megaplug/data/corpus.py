"""A job's training and held-out rows."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from megaplug.config import DataConfig
from megaplug.data.cache import Cached, cache_folder, cached
from megaplug.data.documents import Chat, Document, Fields, Pair
from megaplug.data.rows import Row, Rows
from megaplug.data.sources import Source, Watch, find_source, name_of
from megaplug.data.tokenising import cut, digest_of, tokenised
from megaplug.errors import DataError

log = logging.getLogger(__name__)

NOTABLE_OVERLAP = 0.01  # a few short closing rows are alike in any corpus

Progress = Callable[[str], AbstractContextManager[Watch]]  # takes the name of the work


def _unwatched(_: str) -> AbstractContextManager[Watch]:
    return nullcontext(lambda _: None)


@dataclass(frozen=True)
class Corpus:
    train: Rows
    held_out: Rows

    def scorable(self) -> Rows:
        if not self.held_out:
            raise DataError(
                "No text is held out to score. Set data.eval, a data.held_out_share above 0, "
                "or eval.enabled=false."
            )
        return self.held_out


def build_corpus(config: DataConfig, tokenizer: Any, progress: Progress = _unwatched) -> Corpus:
    """Without `data.eval`, part of `data.train` is held out.

    That is so whether or not this run scores it, so that a later `eval` finds it unseen.
    """
    if config.eval is not None:  # first, as it is the quicker to fail
        held_out = _tokens(config, "eval", tokenizer, progress).rows
    text = _tokens(config, "train", tokenizer, progress)
    rows = text.rows
    if config.eval is not None:
        corpus = Corpus(rows, held_out)
    elif config.held_out_share == 0:
        corpus = Corpus(rows, rows.chosen(slice(0)))
    elif len(chosen := held_out_documents(text.digests, config.held_out_share)):
        held = rows.table["document"] <= chosen[-1]
        corpus = Corpus(rows.chosen(~held), rows.chosen(held))
    else:
        end = len(rows) - max(1, round(config.held_out_share * len(rows)))
        corpus = Corpus(rows.chosen(slice(end)), rows.chosen(slice(end, None)))
        log.info("Too few documents to hold out whole ones, so the end of the text is held out.")

    if not corpus.train:
        raise DataError(
            f"data.train: {name_of(config.train)} is too short to both train on and hold a part "
            "out. Give more text, a smaller data.seq_len, other text as data.eval, "
            "or data.held_out_share=0 with eval.enabled=false."
        )
    seen = np.isin(corpus.held_out.table["hash"], corpus.train.table["hash"])
    repeated = corpus.held_out.chosen(seen).targets
    if repeated > NOTABLE_OVERLAP * corpus.held_out.targets:
        log.warning("%d held-out tokens are in rows that the training text has too.", repeated)
    log.info(
        "Text: %s training tokens in %s rows, %s held-out tokens.",
        *(f"{n:,}" for n in (corpus.train.targets, len(corpus.train), corpus.held_out.targets)),
    )
    return corpus


def held_out_rows(config: DataConfig, tokenizer: Any, progress: Progress = _unwatched) -> Rows:
    """The corpus's held-out part, without reading the training text where that is not needed."""
    if config.eval is None:
        return build_corpus(config, tokenizer, progress).scorable()
    return _tokens(config, "eval", tokenizer, progress).rows


def training_texts(config: DataConfig) -> Iterator[str]:
    """The text of `data.train` that is not held out whole, for a new tokenizer to be fitted to."""
    with _source(config, "train") as source:

        def texts() -> Iterator[Iterable[str]]:
            for document in filter(None, source.documents(Counter(), lambda _: None)):
                if isinstance(document, Chat):
                    raise DataError(
                        f"{document.where} is a chat, and a new tokenizer has no chat template. "
                        "Set model.tokenizer_name_or_path."
                    )
                if isinstance(document, Pair):
                    yield (document.prompt + document.completion,)
                else:
                    yield document.parts

        if not len(digests := np.fromiter(map(digest_of, texts()), np.uint64)):
            raise DataError(f"{name_of(config.train)} holds no text.")
        chosen = held_out_documents(digests, config.held_out_share if config.eval is None else 0)
        for parts, held in zip(texts(), np.isin(digests, chosen), strict=True):
            if not held:
                yield from cut(parts, lambda *_: True)


def held_out_documents(digests: Any, share: float) -> Any:
    """Chosen by content, so seed and file order change nothing, and copies stay on one side."""
    distinct = np.unique(digests)
    return distinct[: int(share * len(distinct))]


@contextmanager
def _source(config: DataConfig, part: str) -> Iterator[Source]:
    key = f"data.{part}"
    try:
        yield find_source(getattr(config, part), key, Fields(config))
    except DataError as error:
        raise DataError(f"{key}: {error}") from None


def _tokens(config: DataConfig, part: str, tokenizer: Any, progress: Progress) -> Cached:
    name = name_of(getattr(config, part))
    with _source(config, part) as source:

        def make(left_out: Counter[str]) -> Iterator[tuple[Row, int | None]]:
            def filled(watch: Watch) -> Iterator[Document]:
                for document in source.documents(left_out, watch):
                    if document is None:
                        left_out["empty documents"] += 1
                    else:
                        yield document

            with progress(f"Tokenising {name}") as watch:
                yield from tokenised(filled(watch), tokenizer)
            if source.identity() != content:
                raise DataError(f"{name} changed while it was read.")

        content = source.identity()
        fields = config.text_field, config.prompt_field, config.completion_field
        identity = [content, fields, _identity(tokenizer)]
        found = cached(cache_folder(config.cache_dir), identity, config.seq_len, make)
        if not len(found.digests):
            raise DataError(f"{name} holds no text.")
        if not found.rows:
            raise DataError(f"{name} has no token to learn. In a chat those are the assistant's.")
    for what, count in found.left_out.items():
        log.warning("data.%s: left out %d %s.", part, count, what)
    if found.split:
        log.warning(
            "data.%s: %d prompts or chats are longer than data.seq_len, and are cut into rows "
            "that do not see one another.",
            *(part, found.split),
        )
    return found


def _identity(tokenizer: Any) -> Any:
    added = tokenizer("a b")["input_ids"]  # a call also clears the truncation that was saved
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else [type(tokenizer).__name__, tokenizer.get_vocab()]
    special = tokenizer.special_tokens_map, tokenizer.split_special_tokens
    return [rules, added, special, tokenizer.chat_template]
