"""A file's text, a part at a time, however it was compressed and encoded."""

import functools
import io
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import charset_normalizer
from xopen import xopen

from megaplug.errors import DataError

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
# The likeliest first, each with how odd its text may look. Almost any bytes decode as the last.
ENCODINGS = {"utf_8": math.inf, "utf_32": math.inf, "utf_16": math.inf, "cp1252": 0.3}
PART_CHARS = 2**18
_SAMPLE_BLOCKS, _BLOCK_BYTES = 4, 1024
_STARTS_A_CHARACTER = re.compile(rb"[^\x80-\xbf\xdc-\xdf][^\xdc-\xdf]")  # in all of ENCODINGS
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the latter stand for bytes that did not decode

Watch = Callable[[int], None]  # is told how many of the file's bytes have been read


@contextmanager
def opened(path: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The decompressed stream, and the file under it."""
    try:
        # Without a name xopen goes by the content. A browser may unpack a file and keep its name.
        with (
            open(os.open(path, os.O_RDONLY), "rb") as file,
            xopen(file, "rb", threads=0) as stream,
        ):
            yield stream, file
    except DataError:
        raise
    except Exception as error:  # the decompressors share no base class
        raise DataError(f"cannot read {path}: {getattr(error, 'strerror', '') or error}.") from None


def parts(path: Path, watch: Watch = lambda _: None) -> Iterator[str]:
    """Yields the text in parts, with every line ending in \\n."""
    encoding, line = _encoding(path), 1
    with opened(path) as (stream, file):
        text = io.TextIOWrapper(stream, encoding, "surrogateescape")
        for number, part in enumerate(iter(functools.partial(text.read, PART_CHARS), "")):
            if found := _NOT_TEXT.search(part):
                line += part.count("\n", 0, found.start())
                name = encoding.upper().replace("_", "-")
                fault = "NUL bytes, as in a binary file" if found[0] == "\0" else f"not {name}"
                raise DataError(f"{path}, line {line}: {fault}. Save it as UTF-8.")
            line += part.count("\n")
            watch(file.tell())
            yield part if number else part.removeprefix("\ufeff")


def lines(text: Iterable[str], path: Path, limit: int) -> Iterator[str]:
    """With their ends. Not by splitlines(), which also splits at U+2028 inside a JSON string."""
    opening: list[str] = []
    size, number = 0, 1
    for part in text:
        *ended, rest = part.split("\n")
        for line in ended:
            require_size(size + len(line), limit, f"{path}, line {number}")
            yield "".join([*opening, line, "\n"])
            opening, size, number = [], 0, number + 1
        opening.append(rest)
        require_size(size := size + len(rest), limit, f"{path}, line {number}")
    if size:
        yield "".join(opening)


def require_size(characters: int, limit: int, where: str) -> None:
    if characters > limit:
        raise too_large(limit, where)


def too_large(limit: int, where: str) -> DataError:
    return DataError(
        f"{where}: the record has over {limit:,} characters. Look for a missing line break or "
        "closing quote, or raise data.max_record_chars. A .txt file may have any size."
    )


def _encoding(path: Path) -> str:
    """The likeliest that fits. The library's own ranking takes some UTF-8 for Windows-1252."""
    matches = charset_normalizer.from_bytes(
        _sample(path), threshold=math.inf, cp_isolation=[*ENCODINGS], preemptive_behaviour=False
    )
    fitting = [match.encoding for match in matches if match.chaos < ENCODINGS[match.encoding]]
    if not fitting:
        raise DataError(f"{path} is not text in Unicode or Windows-1252. Save it as UTF-8.")
    return min(fitting, key=[*ENCODINGS].index)


def _sample(path: Path) -> bytes:
    """Whole characters from where the file first leaves ASCII, which says nothing of it."""
    with opened(path) as (stream, _):
        blocks = iter(functools.partial(stream.read, _BLOCK_BYTES), b"")
        telling = itertools.dropwhile(bytes.isascii, blocks)
        sample = b"".join(itertools.islice(telling, _SAMPLE_BLOCKS))
    if len(sample) < _SAMPLE_BLOCKS * _BLOCK_BYTES:
        return sample
    ends = range(len(sample) - 4, 0, -4)
    return sample[: next((end for end in ends if _STARTS_A_CHARACTER.match(sample, end)), 0)]
