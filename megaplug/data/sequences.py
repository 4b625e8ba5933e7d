"""Sequences of tokens. No sequence holds more than one document.

A token that is read but not learned, such as a prompt's, is stored as `~id`, which is negative.
"""

import hashlib
import mmap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
import numpy.typing as npt
from transformers import PreTrainedTokenizerBase

TokenSequence = npt.NDArray[np.int32]
Digests = npt.NDArray[np.uint64]

TABLE_ENTRY = np.dtype(
    [("start", "<i8"), ("length", "<i4"), ("targets", "<i4"), ("hash", "<u8"), ("document", "<u8")]
)
READS_BETWEEN_RELEASES = 128
_FILE_TOKENS = 2**48  # in a table, each file's tokens start so much later than the last one's


class TokenFile(NamedTuple):
    path: Path
    source: str = ""  # its name in a mixture


class TokenSequences(Sequence[TokenSequence]):
    """The sequences of memory-mapped files of tokens, followed by any `more` that are in memory.

    Pickling one copies the files' names and the table, but not the tokens.
    """

    def __init__(
        self,
        files: Sequence[TokenFile],
        table: npt.NDArray[np.void],
        highest: int,
        more: Sequence[TokenSequence] = (),
    ) -> None:
        """`table` has a TABLE_ENTRY for each sequence. `highest` is the files' highest token id."""
        self._files, self.table, self.highest, self.more = files, table, highest, more
        self._maps: dict[Path, mmap.mmap] = {}
        self._reads = 0

    @classmethod
    def joined(cls, sources: Mapping[str, "TokenSequences"]) -> "TokenSequences":
        """The sequences of several single files, one after another."""
        files, tables = [], []
        for number, (name, part) in enumerate(sources.items()):
            files.append(TokenFile(part._files[0].path, name))
            tables.append(table := part.table.copy())
            table["start"] += number * _FILE_TOKENS
        return cls(files, np.concatenate(tables), max(part.highest for part in sources.values()))

    def by_source(self) -> dict[str, "TokenSequences"]:
        numbers = self.table["start"] // _FILE_TOKENS
        return {file.source: self.select(numbers == at) for at, file in enumerate(self._files)}

    @property
    def lengths(self) -> npt.NDArray[np.int64]:
        more = np.array([len(sequence) for sequence in self.more], np.int64)
        return np.concatenate([self.table["length"], more])

    @property
    def targets(self) -> int:
        return int(self.table["targets"].sum(dtype=np.int64)) + count_targets(self.more)

    def digest(self) -> str:
        return hashlib.sha256(self.table["hash"].tobytes()).hexdigest()

    def select(self, which: slice | npt.NDArray[np.bool_]) -> "TokenSequences":
        return TokenSequences(self._files, self.table[which], self.highest)

    def with_more(self, sequences: Sequence[TokenSequence]) -> "TokenSequences":
        return TokenSequences(self._files, self.table, self.highest, [*self.more, *sequences])

    def __len__(self) -> int:
        return len(self.table) + len(self.more)

    @overload
    def __getitem__(self, index: int) -> TokenSequence: ...
    @overload
    def __getitem__(self, index: slice) -> list[TokenSequence]: ...
    def __getitem__(self, index: int | slice) -> TokenSequence | list[TokenSequence]:
        places = range(len(self))[index]
        if isinstance(places, range):
            return [self[place] for place in places]
        if places >= len(self.table):
            return self.more[places - len(self.table)]
        start, length, *_ = self.table[places].tolist()
        self._reads += 1
        return self._read(start, length, release=self._reads % READS_BETWEEN_RELEASES == 0)

    def stretches(self, size: int, overlap: int) -> Iterator[TokenSequence]:
        """Yields the file's sequences, joined where they touch, in overlapping pieces."""
        starts, ends = self.table["start"], self.table["start"] + self.table["length"]
        gaps = np.flatnonzero(starts[1:] > ends[:-1])
        firsts, lasts = [*starts[:1], *starts[gaps + 1]], [*ends[gaps], *ends[-1:]]
        for first, last in zip(firsts, lasts, strict=True):
            for start in range(first, max(first + 1, last - overlap), size - overlap):
                self._reads += 1
                release = last - first > size or self._reads % READS_BETWEEN_RELEASES == 0
                yield self._read(start, min(size, last - start), release)

    def _read(self, start: int, length: int, release: bool) -> TokenSequence:
        number, start = divmod(int(start), _FILE_TOKENS)
        if (path := self._files[number].path) not in self._maps:
            with path.open("rb") as file:
                self._maps[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        for mapped in self._maps.values() if release else ():
            mapped.madvise(mmap.MADV_DONTNEED)  # or each page that was read counts as our memory
        return np.frombuffer(self._maps[path], np.int32, length, 4 * start).copy()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_maps": {}}


def ids_of(sequence: TokenSequence) -> TokenSequence:
    return np.where(sequence < 0, ~sequence, sequence)


def encode_opening(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The tokens of a text that is to go on, so without an end token that the tokenizer adds."""
    encoded = tokenizer(text, return_special_tokens_mask=True)
    ids: list[int] = encoded["input_ids"]
    if ids[1:2] == ids[:1] and encoded["special_tokens_mask"][:2] == [1, 0]:
        ids = ids[1:]  # the text has its opening token already
    closed = len(ids) > 1 and ids[-1] == tokenizer.eos_token_id
    return ids[:-1] if closed and encoded["special_tokens_mask"][-1] else ids


def hash_of(sequence: TokenSequence) -> int:
    return int.from_bytes(hashlib.sha256(sequence.data).digest()[:8])


def evenly_spaced(sequences: Sequence[TokenSequence], count: int | None) -> list[TokenSequence]:
    """At most `count` sequences, evenly spaced so that they cover all the documents."""
    if count is None or count >= len(sequences):
        return list(sequences)
    return [sequences[(2 * index + 1) * len(sequences) // (2 * count)] for index in range(count)]


class Scored(list[TokenSequence]):
    """The held-out sequences that are scored. Each source gets a like part of the `most`."""

    def __init__(self, held_out: TokenSequences | None = None, most: int | None = None) -> None:
        parts = (
            {name: part for name, part in held_out.by_source().items() if part} if held_out else {}
        )
        each = most and -(-most // max(1, len(parts)))
        self.by_source = {name: evenly_spaced(part, each) for name, part in parts.items()}
        super().__init__(one for part in self.by_source.values() for one in part)


def count_targets(sequences: Sequence[TokenSequence]) -> int:
    """Counts the tokens that are learned. A sequence's first token never is."""
    return sum(int(np.count_nonzero(sequence[1:] >= 0)) for sequence in sequences)
