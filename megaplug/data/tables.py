"""The records of CSV and Parquet files."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from megaplug.data.decoding import decompressed, lines, too_large
from megaplug.data.documents import TOOLS, Fields
from megaplug.data.json_records import Records
from megaplug.errors import DataError

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"
MOST_TITLE_LINES = 30
ROWS_AT_ONCE = 64


def csv_records(text: Iterable[str], path: Path, fields: Fields, left_out: Counter[str]) -> Records:
    """The header is the first line that names the fields, and shows the delimiter."""
    rest = lines(text, path, fields.limit)
    opening = list(itertools.islice(rest, MOST_TITLE_LINES))
    if not any(map(str.strip, opening)) and next(rest, None) is None:
        return
    place, delimiter, header = _header(opening, path, fields)
    left_out["lines above a header"] += sum(bool(line.strip()) for line in opening[:place])
    csv.field_size_limit(max(csv.field_size_limit(), fields.limit))
    body = itertools.chain(opening[place + 1 :], rest)
    reader = csv.reader(body, delimiter=delimiter, strict=True)
    while True:
        where = f"{path}, line {place + 2 + reader.line_num}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "limit" in str(error):
                raise too_large(fields.limit, where) from None
            raise DataError(
                f"{where}: a quoted cell is not closed, or goes on after its closing quote. "
                'Inside one, write " as "".'
            ) from None
        if cells is None:
            return
        if not any(map(str.strip, cells)):
            left_out["blank rows"] += 1
        elif [cells[0].lstrip("\ufeff"), *cells[1:]] == header:
            left_out["repeated headers"] += 1
        elif any(map(str.strip, [*cells[len(header) :], *header[len(cells) :]])):
            raise DataError(
                f"{where}: {len(cells)} cells, but the header has {len(header)}. Put a cell that "
                f"holds {delimiter!r} or a line break in double quotes."
            )
        else:
            yield dict(zip(header, cells, strict=False)), where


def _header(opening: list[str], path: Path, fields: Fields) -> tuple[int, str, list[str]]:
    """Its place among the lines, its delimiter and its names."""
    filled = [(place, line) for place, line in enumerate(opening) if line.strip()]
    splits = {
        place: sorted(
            ((mark, next(csv.reader([line[:65536]], delimiter=mark))) for mark in DELIMITERS),
            key=lambda split: -len(split[1]),
        )
        for place, line in filled
    }
    found = [
        (place, mark, names)
        for place, ways in splits.items()
        for mark, names in ways
        if fields.among(list(dict.fromkeys(names)), f"{path}, line {place + 1}")
    ]
    if not found:
        place = max(splits, key=lambda place: len(splits[place][0][1]), default=0)
        fields.require(splits[place][0][1] if splits else [], f"{path}, line {place + 1}")
    place, mark, names = found[0]
    if sum(map(bool, names)) == 1:  # a title may be the very word
        below = next((other for other in splits if other > place), None)
        wider = (way for way in found if way[0] == below and sum(map(bool, way[2])) > 1)
        place, mark, names = next(wider, found[0])
    fields.require(names, f"{path}, line {place + 1}")
    # A lone column has no delimiter to go by, so a comma in it is text.
    return place, mark if len(names) > 1 else NO_DELIMITER, names


def parquet_records(file: IO[bytes], path: Path, fields: Fields) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(decompressed(file), buffer_size=2**20, pre_buffer=False)
        names = table.schema_arrow.names
        columns = fields.require(names, str(path)) + [TOOLS] * (TOOLS in names)
        batches = table.iter_batches(ROWS_AT_ONCE, columns=columns, use_threads=False)
        records = (record for batch in batches for record in batch.to_pylist())
        for number, record in enumerate(records, start=1):
            yield record, f"{path}, row {number}"
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise DataError(f"cannot read {path} as Parquet: {error}") from None
