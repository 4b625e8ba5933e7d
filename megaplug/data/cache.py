"""Tokens on disk, in a folder named for all that they depend on, so that they are made once.

The folder holds `tokens.bin`, `documents.bin` and `about.json`, and a table of sequences for each
`seq_len`. Replies longer than `seq_len` are left out, so a text with replies has a folder for each.
"""

import fcntl
import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megaplug.base.atomic import atomic_write, fsync, scratch_beside
from megaplug.data.sequences import TABLE_ENTRY, Digests, TokenFile, TokenSequences, hash_of
from megaplug.data.tokenising import Counts, TokenRun
from megaplug.errors import DataError

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  # of the files, and of the rules of tokenizing. It is part of a folder's name.
_DOCUMENT = np.dtype([("end", "<i8"), ("digest", "<u8")])
_FILES = ("tokens.bin", "documents.bin")

Tokenise = Callable[[Counts], Iterable[TokenRun]]


@dataclass(frozen=True)
class CachedText:
    sequences: TokenSequences
    digests: Digests  # of the documents, in their order
    counts: Counts


def cache_folder(chosen: str | None) -> Path:
    if chosen:
        return Path(chosen).expanduser().absolute()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "megaplug/tokens"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        return folder.absolute()
    log.warning("%s cannot be written to, so the tokens are not kept. Set data.cache_dir.", folder)
    return Path(tempfile.mkdtemp(prefix="megaplug-tokens-"))


def load_or_tokenise(root: Path, identity: object, seq_len: int, make: Tokenise) -> CachedText:
    name = hashlib.sha256(json.dumps([FORMAT_VERSION, identity], default=str).encode()).hexdigest()
    of_texts, of_replies = root / name[:32], root / f"{name[:32]}-{seq_len}"
    try:
        root.mkdir(parents=True, exist_ok=True)
        with _lock(of_texts.with_suffix(".lock")):
            for folder in (of_texts, of_replies):
                if (about := _read_about(folder)) is not None:
                    return _open(folder, about, seq_len)
                shutil.rmtree(folder, ignore_errors=True)
            with scratch_beside(of_texts, "partial") as temporary:
                about = _write(temporary, make)
                folder = temporary.rename(of_replies if about["counts"]["replies"] else of_texts)
            return _open(folder, about, seq_len)
    except OSError as error:
        raise DataError(
            f"cannot keep the tokens in {root}: {error}. They take 4 bytes each; "
            "data.cache_dir names another folder."
        ) from None


@contextmanager
def _lock(path: Path) -> Iterator[None]:
    """Of ranks or jobs that start together one tokenises, and the others wait for it."""
    with path.open("a") as file:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _read_about(folder: Path) -> dict[str, Any] | None:
    """Reads the folder's `about.json`, or returns None if the folder is not whole."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        about: dict[str, Any] = json.loads((folder / "about.json").read_bytes())
        if about["sizes"] == [(folder / name).stat().st_size for name in _FILES]:
            return about
    return None


def _write(folder: Path, make: Tokenise) -> dict[str, Any]:
    counts, count, highest = Counts(), 0, 0
    folder.mkdir()
    with (folder / _FILES[0]).open("wb") as tokens, (folder / _FILES[1]).open("wb") as documents:
        for run, digest in make(counts):
            tokens.write(run.tobytes())
            count += len(run)
            highest = max(highest, int(run.max(initial=0)), ~int(run.min(initial=0)))
            if digest is not None:
                documents.write(np.array((count, digest), _DOCUMENT).tobytes())
    sizes = [(folder / name).stat().st_size for name in _FILES]
    about = {"format_version": FORMAT_VERSION, "sizes": sizes, "highest": highest}
    about["counts"] = vars(counts)
    (folder / "about.json").write_text(json.dumps(about), encoding="utf-8")
    fsync(*folder.iterdir())
    return about


def _open(folder: Path, about: dict[str, Any], seq_len: int) -> CachedText:
    documents, path = np.fromfile(folder / _FILES[1], _DOCUMENT), folder / f"rows-{seq_len}.npy"
    try:
        table = np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError):
        table = _build_table(folder / _FILES[0], documents, seq_len)
        with atomic_write(path) as temporary, temporary.open("wb") as file:
            np.save(file, table)
    counts = Counts(**about["counts"])
    counts.left_out = Counter(counts.left_out)
    lengths = np.diff(documents["end"], prepend=0)
    counts.left_out["documents of one token"] += int((lengths == 1).sum())
    sequences = TokenSequences([TokenFile(folder / _FILES[0])], table, about["highest"])
    return CachedText(sequences, documents["digest"], counts)


def _build_table(tokens: Path, documents: Any, seq_len: int) -> Any:
    """Cuts documents into sequences that overlap by one token. A sequence's first token is never a
    target, so this way every token but a document's first is one exactly once."""
    ends = documents["end"]
    starts = np.concatenate([[0], ends[:-1]])[: len(ends)]
    counts = np.maximum(0, -(-(ends - starts - 1) // (seq_len - 1)))
    owners = np.repeat(np.arange(len(ends)), counts)
    table = np.zeros(len(owners), TABLE_ENTRY)
    within = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
    table["start"] = starts[owners] + within * (seq_len - 1)
    table["length"] = np.minimum(seq_len, ends[owners] - table["start"])
    table["document"] = documents["digest"][owners]
    hashes, targets = table["hash"], table["targets"]
    for at, sequence in enumerate(TokenSequences([TokenFile(tokens)], table, 0)):
        hashes[at] = hash_of(sequence)
        targets[at] = np.count_nonzero(sequence[1:] >= 0)
    return table
