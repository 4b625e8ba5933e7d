"""A file's text, a part at a time, however it was compressed and encoded."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from megaplug.errors import DataError

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
PART_BYTES = 2**18
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decompressed(file: IO[bytes]) -> Any:
    """Told by the first bytes, since a browser may unpack a file and leave its name."""
    head = file.read(10)
    file.seek(0)
    if head.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if re.match(rb"BZh\d1AY&SY", head):
        return bz2.BZ2File(file)
    if head.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(file)
    if head.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        return pyarrow.CompressedInputStream(file, "zstd")
    return file


def parts(file: IO[bytes], path: Path, errors: str = "strict") -> Iterator[str]:
    """Every line ends in \\n."""
    stream = decompressed(file)
    data, line = stream.read(PART_BYTES), 1
    encoding = _encoding(data)
    decoder = codecs.getincrementaldecoder(encoding)(errors)
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    while True:
        state = decoder.getstate()
        try:
            text = newlines.decode(decoder.decode(data, final=not data), final=not data)
        except UnicodeDecodeError:
            decoder.setstate(state)
            line += newlines.decode(_valid_start(decoder, data), final=True).count("\n")
            name = encoding.removesuffix("-sig").upper()
            raise DataError(f"{path}, line {line}: not valid {name}. Save it as UTF-8.") from None
        if (at := text.find("\0")) >= 0:
            line += text.count("\n", 0, at)
            raise DataError(f"{path}, line {line}: NUL bytes, as in a binary or damaged file.")
        if text:
            yield text
        if not data:
            return
        data, line = stream.read(PART_BYTES), line + text.count("\n")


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


def _encoding(head: bytes) -> str:
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    # Without a mark, UTF-16 shows by the zeros beside its ASCII characters.
    even, odd = head[0:4096:2].count(0), head[1:4096:2].count(0)
    if max(even, odd) > max(1, 10 * min(even, odd), len(head[:4096]) // 20):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


def _valid_start(decoder: codecs.IncrementalDecoder, data: bytes) -> str:
    text = []
    try:
        for at in range(len(data)):
            text.append(decoder.decode(data[at : at + 1]))
    except UnicodeDecodeError:
        pass
    return "".join(text)
