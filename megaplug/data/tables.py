"""The records of CSV and Parquet files."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from megaplug.data.decoding import decompressed, lines, too_large
from megaplug.data.documents import Fields
from megaplug.data.json_records import Records
from megaplug.errors import DataError

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"
_BLANK = f"{DELIMITERS} \n"
MOST_TITLE_LINES = 30
ROWS_AT_ONCE = 64


class RowError(DataError):
    """A table has the fields, and a row that cannot be read."""


def csv_records(text: Iterable[str], path: Path, fields: Fields, left_out: Counter[str]) -> Records:
    """The header is the first line that names the fields, and shows the delimiter."""
    rest = lines(text, path, fields.limit)
    opening = list(itertools.islice(rest, MOST_TITLE_LINES))
    if not any(map(str.strip, opening)) and next(rest, None) is None:
        return
    place, delimiter, header = _header(opening, path, fields)
    left_out["lines above a header"] += sum(bool(line.strip()) for line in opening[:place])
    csv.field_size_limit(max(csv.field_size_limit(), fields.limit))
    width = max(at for at, name in enumerate(header, start=1) if name.strip())
    body = itertools.chain(opening[place + 1 :], rest)
    reader = csv.reader(body, delimiter=delimiter, strict=True)
    while True:
        where = f"{path}, line {place + 2 + reader.line_num}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "limit" in str(error):
                raise too_large(fields.limit, where) from None
            raise RowError(
                f"{where}: a quoted cell is not closed, or goes on after its closing quote. "
                'Inside one, write " as "".'
            ) from None
        if cells is None:
            return
        if not any(map(str.strip, cells)):
            left_out["blank rows"] += 1
        elif [cells[0].lstrip("\ufeff"), *cells[1:]] == header:
            left_out["repeated headers"] += 1
        elif any(map(str.strip, [*cells[width:], *header[len(cells) :]])):
            raise RowError(
                f"{where}: {len(cells)} cells, but the header has {width}. Put a cell that "
                f"holds {delimiter!r} or a line break in double quotes."
            )
        else:
            yield dict(zip(header, cells, strict=False)), where


def _header(opening: list[str], path: Path, fields: Fields) -> tuple[int, str, list[str]]:
    """Its place among the lines, its delimiter and its names."""
    filled = [(place, line) for place, line in enumerate(opening) if line.strip(_BLANK)]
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
    for above in (other for other in splits if other < place):
        if _could_be_a_header(cells := dict(splits[above])[mark], len(names)):
            raise DataError(
                f"{path}: the header could be line {above + 1}, which has "
                f"{', '.join(repr(cell[:40]) for cell in cells[:20])}, or line {place + 1}. Name "
                "your column with data.text_field, or remove the lines above the header."
            )
    # A lone column has no delimiter to go by, so a comma in it is text.
    return place, mark if len(names) > 1 else NO_DELIMITER, names


def _could_be_a_header(cells: list[str], width: int) -> bool:
    """A title has fewer cells, or empty ones, or a space after its comma. An index has no name."""
    named = cells[1:] if len(cells) > 2 else cells
    return len(cells) == width > 1 and all(cell[:1].strip() for cell in named)


def parquet_records(file: IO[bytes], path: Path, fields: Fields) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(decompressed(file), buffer_size=2**20, pre_buffer=False)
        columns = fields.columns(table.schema_arrow.names, str(path))
        batches = table.iter_batches(ROWS_AT_ONCE, columns=columns, use_threads=False)
        records = (record for batch in batches for record in batch.to_pylist())
        for number, record in enumerate(records, start=1):
            yield record, f"{path}, row {number}"
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise DataError(f"cannot read {path} as Parquet: {error}") from None
