"""The records of JSONL and JSON files, without holding a file whole."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from megaplug.data.decoding import lines, require_size
from megaplug.data.documents import Fields
from megaplug.errors import DataError

Records = Iterator[tuple[Any, str]]  # each with its place, for messages

_VISIBLE = re.compile(r"[^\s\ufeff]")
_LONGEST_LITERAL = 16  # a fault this near the end may only be a value that is cut short


def jsonl_records(text: Iterable[str], path: Path, fields: Fields) -> Records:
    for number, line in enumerate(lines(text, path, fields.limit), start=1):
        if line := line.lstrip("\ufeff").strip():  # joined files have a mark on inner lines
            where = f"{path}, line {number}"
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise DataError(
                    f"{where}: not JSON ({getattr(error, 'msg', error)}). "
                    "Each line must be one object."
                ) from None
            yield record, where


def json_records(text: Iterable[str], path: Path, fields: Fields) -> Records:
    """Of a list, of objects one after another, or of an object's only list of objects."""
    cursor = _Cursor(iter(text), path, fields.limit)
    while mark := cursor.peek():
        if mark == "[":
            yield from cursor.elements()
            continue
        record, where = cursor.value()
        lists = []
        if isinstance(record, dict) and fields.among(record, where) is None:
            lists = [(key, value) for key, value in record.items() if _holds_objects(value)]
        if len(lists) == 1:
            key, records = lists[0]
            yield from ((one, f"{where}, {key}[{at}]") for at, one in enumerate(records))
        else:
            yield record, where


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


class _Cursor:
    def __init__(self, text: Iterator[str], path: Path, limit: int) -> None:
        self._text, self._path, self._limit = text, path, limit
        self._held, self._at, self._line = "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    @property
    def _where(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while (found := _VISIBLE.search(self._held, self._at)) is None:
            self._move(len(self._held))
            if not self._read_on():
                return ""
        self._move(found.start())
        return found[0]

    def value(self) -> tuple[Any, str]:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._held, self._at)
                break
            except json.JSONDecodeError as error:
                near_end = error.pos > len(self._held) - _LONGEST_LITERAL
                if near_end or error.msg.startswith("Unterminated"):
                    require_size(len(self._held) - self._at, self._limit, self._where)
                    if self._read_on():
                        continue
                self._move(error.pos)
                raise DataError(f"{self._where}: not JSON ({error.msg}).") from None
            except (ValueError, RecursionError) as error:
                raise DataError(f"{self._where}: not JSON ({error}).") from None
        where = self._where
        self._move(end)
        return value, where

    def elements(self) -> Records:
        self._move(self._at + 1)
        while self.peek() != "]":
            yield self.value()
            if (mark := self.peek()) not in (",", "]"):
                raise DataError(f"{self._where}: not JSON (Expecting ',' or ']').")
            self._move(self._at + (mark == ","))
        self._move(self._at + 1)

    def _move(self, to: int) -> None:
        self._line += self._held.count("\n", self._at, to)
        self._at = to

    def _read_on(self) -> bool:
        """Doubles what is held, so that a long value is parsed only a few times."""
        rest, more, size = self._held[self._at :], [], 0
        while size <= len(rest) and (part := next(self._text, None)) is not None:
            more.append(part)
            size += len(part)
        if more:
            self._held, self._at = "".join([rest, *more]), 0
        return bool(more)
