"""A field's value, checked: a string, or a list of messages."""

import json
import math
from typing import Any

from megaplug.data.decoding import require_size
from megaplug.errors import DataError

Message = dict[str, Any]

_KEYS = {"from": "role", "value": "content"}  # ShareGPT's
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


def folded(name: str) -> str:
    return name.strip().casefold()


def is_null(value: Any) -> bool:
    """How a table's empty cell is exported."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def string_of(value: Any, name: str, where: str, limit: int) -> str:
    if is_null(value):
        return ""
    if not isinstance(value, str):
        shown = json.dumps(value, default=str)[:40]
        column = isinstance(value, dict) and next(iter(value), "").isdigit()
        hint = ' From pandas, save with orient="records".' * column
        raise DataError(f"{where}: {name!r} must be a string, not {shown}.{hint}")
    require_size(len(value), limit, where)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise DataError(f"{where}: the text holds half of a \\u surrogate pair.") from None
    return value


def messages_of(value: Any, name: str, where: str, limit: int) -> list[Message]:
    turns = parsed(value, name, where) or []
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise DataError(f"{where}: {name!r} must be a list of objects with role and content.")
    messages = [
        _message(turn, f"{where}: message {number}", limit)
        for number, turn in enumerate(turns, start=1)
    ]
    require_size(sum(len(message["content"]) for message in messages), limit, where)
    return messages


def parsed(value: Any, name: str, where: str) -> Any:
    """A table's cell holds a list as JSON. None if it is empty."""
    if is_null(value) or not value:
        return None
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise DataError(f"{where}: {name!r} is a string, and not JSON ({error}).") from None


def _message(turn: dict[str, Any], where: str, limit: int) -> Message:
    given = {folded(key): value for key, value in turn.items()}
    if "role" not in given:
        given = {_KEYS.get(key, key): value for key, value in given.items()}
    if not isinstance(role := given.get("role"), str) or not {"content", "tool_calls"} & set(given):
        shown = ", ".join(map(repr, turn)) or "no keys"
        raise DataError(f"{where} needs a role and a content. It has {shown}.")
    content = given.get("content")
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    # A table gives every message the keys that any has, with nulls.
    return {key: value for key, value in given.items() if value is not None} | {
        "role": _ROLES.get(folded(role), folded(role)),
        "content": string_of(content, "content", where, limit),
    }


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
