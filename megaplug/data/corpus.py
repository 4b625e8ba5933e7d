"""A job's training and held-out sequences.

A perplexity means something only on text that the model has never seen, and a model may have been
fine-tuned before. So its folder carries a `History` of its earlier splits, and whatever those may
have trained on is dropped from the held-out part.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from megaplug.config import DataConfig
from megaplug.config.checking import Source, sources_in
from megaplug.data.cache import CachedText, cache_folder, load_or_tokenise
from megaplug.data.documents import Chat, Document, Fields, Pair
from megaplug.data.sequences import Digests, TokenSequences
from megaplug.data.sources.source import (
    DataSource,
    Files,
    Watch,
    find_source,
    is_local,
    name_of,
    named_sources,
)
from megaplug.data.splits import Fingerprint, Split, held_out_documents
from megaplug.data.tokenising import Counts, TokenRun, cut_text, digest_of, tokenise
from megaplug.errors import DataError

log = logging.getLogger(__name__)

Progress = Callable[[str], AbstractContextManager[Watch]]  # takes the name of the work


def _unwatched(_: str) -> AbstractContextManager[Watch]:
    return nullcontext(lambda _: None)


@dataclass(frozen=True)
class Corpus:
    train: TokenSequences
    held_out: TokenSequences  # without what the model was trained on earlier
    splits: list[Split]  # of each source of the training text
    special_tokens: list[int]  # the added tokens that the training text has


@dataclass(frozen=True)
class History:
    """What a model has been trained on."""

    splits: Sequence[Split] = ()
    # The digests of the documents, and of each text whose trained documents are all among them.
    documents: Digests = field(default_factory=lambda: np.zeros(0, np.uint64))

    def after(self, corpus: Corpus) -> "History":
        documents = self.documents
        for split, part in zip(corpus.splits, corpus.train.by_source().values(), strict=True):
            trained = part.table["document"]
            if split.first_token is None:
                trained = np.append(trained, np.uint64(split.whole))
            else:  # the end of the text is held out, which may be a part of this document
                trained = trained[trained != trained[-1]]
            documents = np.union1d(documents, trained)
        others = [other for other in self.splits if other not in corpus.splits]
        return History([*others, *corpus.splits], documents)


_NO_HISTORY = History()


def build_corpus(
    config: DataConfig,
    tokenizer: PreTrainedTokenizerBase,
    progress: Progress = _unwatched,
    earlier: History = _NO_HISTORY,
) -> Corpus:
    """Tokenises the job's text and splits it. `earlier` is what the model was trained on before.

    Without `data.eval`, part of `data.train` is held out, even if this run scores nothing, so that
    a later `eval` finds it unseen.
    """
    if config.eval is not None:  # first, as it is the quicker to fail
        held_out = _read_eval(config, tokenizer, progress, earlier)
    trained, held, splits, special = {}, {}, [], []
    for name, source in named_sources(config.train).items():
        text, fingerprint = _load_tokens(config, "train", source, tokenizer, progress)
        leaves_scoring_to_others = len(text.sequences) == 1 and len(sources_in(config.train)) > 1
        is_split = config.eval is None and not leaves_scoring_to_others
        split = Split.of(text, fingerprint, config.held_out_share if is_split else 0)
        if split.first_token is not None:
            log.info(
                "Too few documents to hold out whole ones, so the end of %s is held out.", name
            )
        is_held = split.holds_out(text.sequences, fingerprint)
        trained[name] = text.sequences.select(~is_held)
        held[name] = _keep_unseen(text.sequences.select(is_held), fingerprint, earlier)
        splits.append(split)
        special += text.counts.special_tokens
        if not trained[name]:
            raise DataError(
                f"data.train: {name_of(source)} is too short to both train on and hold a part "
                "out. Give more text, a smaller data.seq_len, other text as data.eval, "
                "or data.held_out_share=0 with eval.enabled=false."
            )
    if config.eval is None:
        held_out = _joined({name: _not_in_others(name, held[name], trained) for name in held})
    corpus = Corpus(_joined(trained), held_out, splits, list(dict.fromkeys(special)))
    log.info(
        "Text: %s training tokens in %s sequences, %s held-out tokens.",
        *(f"{n:,}" for n in (corpus.train.targets, len(corpus.train), corpus.held_out.targets)),
    )
    return corpus


def held_out_sequences(
    config: DataConfig,
    tokenizer: PreTrainedTokenizerBase,
    progress: Progress = _unwatched,
    earlier: History = _NO_HISTORY,
) -> TokenSequences:
    """The corpus's held-out part, without reading the training text where that is not needed."""
    if config.eval is None:
        return require_scorable(build_corpus(config, tokenizer, progress, earlier).held_out, config)
    return require_scorable(_read_eval(config, tokenizer, progress, earlier), config)


def require_scorable(held_out: TokenSequences, config: DataConfig) -> TokenSequences:
    if held_out:
        return held_out
    if config.eval is None and not config.held_out_share:
        raise DataError(
            "No text is held out to score. Set data.eval, a data.held_out_share above 0, "
            "or eval.enabled=false."
        )
    raise DataError(
        f"The model was trained on {name_of(config.eval or config.train)}, or on a part of it, "
        "and nothing is left that it is sure not to have seen. Name other text as data.eval, or "
        "set eval.enabled=false."
    )


def _read_eval(
    config: DataConfig, tokenizer: PreTrainedTokenizerBase, progress: Progress, earlier: History
) -> TokenSequences:
    parts = {}
    for name, source in named_sources(config.eval).items():
        text, fingerprint = _load_tokens(config, "eval", source, tokenizer, progress)
        parts[name] = _keep_unseen(text.sequences, fingerprint, earlier)
    return _joined(parts)


def _joined(parts: dict[str, TokenSequences]) -> TokenSequences:
    return TokenSequences.joined(parts) if len(parts) > 1 else next(iter(parts.values()))


def _not_in_others(
    source: str, held: TokenSequences, trained: dict[str, TokenSequences]
) -> TokenSequences:
    """Each source is split by itself, so another may train on a document that this holds out."""
    for part in (part for name, part in trained.items() if name != source):
        held = held.select(~np.isin(held.table["document"], part.table["document"]))
    return held


def _keep_unseen(
    sequences: TokenSequences, fingerprint: Fingerprint, earlier: History
) -> TokenSequences:
    unseen = sequences.select(~np.isin(sequences.table["document"], earlier.documents))
    for split in earlier.splits:
        if not split.shares_text_with(fingerprint):
            continue
        if np.uint64(split.whole) not in earlier.documents:
            unseen = unseen.select(split.holds_out(unseen, fingerprint))
        elif not np.isin(fingerprint.documents, earlier.documents).any():
            unseen = unseen.select(slice(0))  # the same files, read by other fields
    if seen := len(sequences) - len(unseen):
        log.info("%d sequences are not scored, as the model may have been trained on them.", seen)
    return unseen


def training_texts(config: DataConfig) -> Iterator[str]:
    """The text of `data.train` that is not held out whole, for a new tokenizer to be fitted to."""
    for source in sources_in(config.train):
        yield from _training_texts(config, source)


def _training_texts(config: DataConfig, named: Source) -> Iterator[str]:
    with _open_source(config, "train", named) as source:

        def texts() -> Iterator[Iterable[str]]:
            for document in filter(None, source.documents(Counter(), lambda _: None)):
                if isinstance(document, Chat) and document.without_template:
                    document = document.without_template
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
            raise DataError(f"{name_of(named)} holds no text.")
        chosen = held_out_documents(digests, config.held_out_share if config.eval is None else 0)
        for parts, held in zip(texts(), np.isin(digests, chosen), strict=True):
            if not held:
                yield from cut_text(parts, lambda *_: True)


@contextmanager
def _open_source(config: DataConfig, part: str, source: Source) -> Iterator[DataSource]:
    key, fields = f"data.{part}", Fields(config)
    scored: set[Path] = set()
    for other in sources_in(config.eval) if part == "train" else ():
        if isinstance(other, str) and is_local(other):
            with _open_source(config, "eval", other) as held_out:
                scored.update(held_out.kinds if isinstance(held_out, Files) else ())
    try:
        yield find_source(source, key, fields, scored)
    except DataError as error:
        raise DataError(f"{key}: {error}") from None


def _load_tokens(
    config: DataConfig,
    part: str,
    named: Source,
    tokenizer: PreTrainedTokenizerBase,
    progress: Progress,
) -> tuple[CachedText, Fingerprint]:
    name = name_of(named)
    with _open_source(config, part, named) as source:

        def make(counts: Counts) -> Iterator[TokenRun]:
            def filled(watch: Watch) -> Iterator[Document]:
                for document in source.documents(counts.left_out, watch):
                    if document is None:
                        counts.left_out["empty documents"] += 1
                    else:
                        yield document

            with progress(f"Tokenising {name}") as watch:
                yield from tokenise(filled(watch), tokenizer, config.seq_len, counts)
            if source.identity() != content:
                raise DataError(f"{name} changed while it was read.")

        content = source.identity()
        fields = config.text_field, config.prompt_field, config.completion_field, config.chat
        identity = [content, fields, _identity(tokenizer)]
        found = load_or_tokenise(cache_folder(config.cache_dir), identity, config.seq_len, make)
        for what, count in (+found.counts.left_out).items():
            log.warning("data.%s: left out %d %s.", part, count, what)
        _require_room(found.counts, config, part)
        if not found.sequences:
            chats = any("repl" in what for what in +found.counts.left_out)
            learned = "has no token to learn. In a chat those are the assistant's"
            raise DataError(f"{name} {learned if chats else 'holds no text'}.")
    files = [digest for _, digest in content] if isinstance(source, Files) else []
    return found, Fingerprint.of(found, files)


def _require_room(counts: Counts, config: DataConfig, part: str) -> None:
    """Warns or raises if replies do not fit, since none is learned in part or without a prompt."""
    if not counts.too_long:
        return
    fault = (
        f"{counts.too_long:,} of {counts.replies:,} replies do not fit in data.seq_len, "
        f"{config.seq_len}, with their prompts. The longest has about {counts.longest:,} tokens."
    )
    if counts.too_long == counts.replies:
        raise DataError(f"{fault} Raise data.seq_len.")
    if counts.too_long > config.max_too_long_share * counts.replies:
        raise DataError(
            f"{fault} Raise data.seq_len, or data.max_too_long_share to leave them out."
        )
    log.warning("data.%s: %s They are left out.", part, fault)


def _identity(tokenizer: PreTrainedTokenizerBase) -> list[object]:
    added = tokenizer("a b")["input_ids"]  # a call also clears the truncation that was saved
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else [type(tokenizer).__name__, tokenizer.get_vocab()]
    special = tokenizer.special_tokens_map, tokenizer.split_special_tokens
    return [rules, added, special, tokenizer.chat_template]
