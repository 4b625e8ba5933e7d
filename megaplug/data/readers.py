"""Reads one file's documents. A text file is one, and so is each record of any other."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from megaplug.data import decoding
from megaplug.data.documents import Document, Fields, Text
from megaplug.data.json_records import Records, json_records, jsonl_records
from megaplug.data.tables import csv_records, parquet_records
from megaplug.errors import DataError

KINDS = dict.fromkeys((".txt", ".text", ".md", ""), "text") | {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
}


def suffix_of(path: Path) -> str:
    """Without that of its compression."""
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in decoding.COMPRESSED_SUFFIXES else name).suffix


def read_file(
    path: Path,
    fields: Fields,
    left_out: Counter[str],
    watch: Callable[[int], None],
    errors: str = "strict",
) -> Iterator[Document | None]:
    """None stands for an empty document. `watch` is told how far the file has been read."""

    def text(file: IO[bytes]) -> Iterator[str]:
        try:
            for part in decoding.parts(file, path, errors):
                yield part
                if not file.closed:
                    watch(file.tell())
        except decoding.READ_ERRORS as error:  # here, as a text's parts are read by the caller
            raise DataError(f"cannot read {path}: {error}") from None

    kind = KINDS[suffix_of(path)]
    try:
        with path.open("rb") as file:
            if kind == "text":
                yield _whole_text(text(file))
                return
            records: Records
            if kind == "parquet":
                records = parquet_records(file, path, fields)
            elif kind == "csv":
                records = csv_records(text(file), path, fields, left_out)
            else:
                read = jsonl_records if kind == "jsonl" else json_records
                records = read(text(file), path, fields)
            for number, (record, where) in enumerate(records):
                yield fields.document(record, where, left_out)
                if kind == "parquet" and number % 1024 == 0:
                    watch(file.tell())
    except decoding.READ_ERRORS as error:
        raise DataError(f"cannot read {path}: {error}") from None


def _whole_text(parts: Iterator[str]) -> Text | None:
    opening = []
    for part in parts:
        opening.append(part)
        if part.strip():
            first = "".join(opening).lstrip("\n")
            return Text(_without_last_newlines(itertools.chain([first], parts)))
    return None


def _without_last_newlines(parts: Iterable[str]) -> Iterator[str]:
    held = 0
    for part in parts:
        if body := part.rstrip("\n"):
            yield "\n" * held + body
            held = 0
        held += len(part) - len(body)
