"""Which files of a folder or a glob are data."""

import glob
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from megaplug.data.documents import Fields, MissingFieldError
from megaplug.data.sources.readers import KINDS, kind_of, records_of, suffix_of
from megaplug.errors import DataError

log = logging.getLogger(__name__)

_ALLOWED = (
    "Allowed: a file, folder or glob of .txt, .md, .jsonl, .json, .csv, .tsv or .parquet, as it is "
    "or compressed by gzip, bzip2, xz or zstd; a hub dataset, OWNER/NAME; or sotu."
)
_LICENCE = re.compile(
    r"(licen[cs]e|copying)([-_.](mit|apache|bsd|[al]?gpl|cc|odc|data|code)\b.*)?\.\w+",
    re.IGNORECASE,
)
_CARD = re.compile(
    r"(readme([-_.]\w\w)?|notice|changelog|citation|authors|sources|requirements|dataset_card)\.\w+",
    re.IGNORECASE,
)
_METADATA = re.compile(
    r"(dataset[-_])?(infos?|meta(data)?|config|manifest|stat(e|s|istics)|index)\.\w+", re.IGNORECASE
)


def find_files(name: str, fields: Fields, without: Collection[Path]) -> dict[Path, str]:
    """The files to read and the kind of each, in the order of their names."""
    if (path := Path(name).expanduser()).is_file():
        if suffix_of(path) not in KINDS:
            raise DataError(f"cannot read {path}, a {suffix_of(path)} file. {_ALLOWED}")
        return {path: kind_of(path, fields)}
    require_a_file(name)
    files = sorted(_matching(path))
    kinds = {file: kind for file in files if (kind := _kind_in_a_folder(file, fields))}
    if not kinds:
        raise DataError(f"{name} holds only files such as {files[0].name}. {_ALLOWED}")
    notes = _notes(kinds, fields)
    if others := [file for file in files if file not in kinds or file in notes]:
        log.warning("Left out %d files that are not data, such as %s.", len(others), others[0])

    scored = {file.resolve() for file in without}
    data = {file: kind for file, kind in kinds.items() if file not in notes}
    kept = {file: kind for file, kind in data.items() if file.resolve() not in scored}
    if not kept:
        raise DataError(f"every file of {name} is in data.eval too, so none is left to train on.")
    if len(kept) < len(data):
        log.info("Left %d files of data.eval out of the training.", len(data) - len(kept))
    return kept


def require_a_file(name: str) -> None:
    """Refuses a path or a glob that names no file. It looks no further than the first."""
    path = Path(name).expanduser()
    if not (path.is_file() or (name and any(_matching(path)))):
        raise DataError(f"no file is found at {name!r}. {_ALLOWED}")


def _matching(path: Path) -> Iterator[Path]:
    folder = next((one for one in (path, *path.parents) if one.is_dir()), path)  # may have brackets
    pattern = Path(glob.escape(str(folder)), "**" if folder == path else path.relative_to(folder))
    found = map(Path, glob.iglob(str(pattern), recursive=True))
    return (file for file in found if not file.is_dir())


def _kind_in_a_folder(file: Path, fields: Fields) -> str | None:
    """A file's kind, if it is data. One without a suffix may be a Makefile, so is never prose."""
    if suffix_of(file) not in KINDS:
        return None
    if suffix_of(file):
        return kind_of(file, fields)
    with suppress(DataError):
        if file.is_file() and (kind := kind_of(file, fields)) != "text":
            return kind
    return None


def _notes(kinds: dict[Path, str], fields: Fields) -> set[Path]:
    """The files that only describe the others."""
    texts = {file for file, kind in kinds.items() if kind == "text"}
    notes = {file for file in texts if _LICENCE.fullmatch(file.name)}
    cards = {file for file in texts if _CARD.fullmatch(file.name)}
    # Beside nothing but prose, a table without the fields is a list of its files. Beside records
    # it is data with a fault, unless its name says otherwise.
    has_prose = bool(texts - notes - cards)
    tables = [file for file, kind in kinds.items() if kind not in ("text", "jsonl")]
    named = {file for file in tables if _METADATA.fullmatch(file.name)}
    doubtful = tables if has_prose else named
    fieldless = {file for file in doubtful if not _has_the_fields(file, kinds[file], fields)}
    has_records = bool(kinds.keys() - texts - fieldless)
    notes |= fieldless & named if has_records else fieldless
    if has_records and not has_prose:
        notes |= cards
    return notes if len(notes) < len(kinds) else set()


def _has_the_fields(file: Path, kind: str, fields: Fields) -> bool:
    records = records_of(file, kind, fields, Counter(), lambda _: None)
    with suppress(MissingFieldError):
        return any(not isinstance(one, dict) or fields.among(one, where) for one, where in records)
    return False
