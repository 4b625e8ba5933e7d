"""What a record holds: a text, a prompt and its completion, or a chat."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from megaplug.config import DataConfig
from megaplug.data.decoding import require_size
from megaplug.errors import DataError

MESSAGES, TOOLS = "messages", "tools"
Message = dict[str, Any]


@dataclass(frozen=True)
class Text:
    parts: Iterable[str]  # those of a file come as it is read


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: Any
    first_taught: int  # the messages before it are a prompt, whoever speaks
    where: str


Document = Text | Pair | Chat


class Fields:
    """Finds the fields to read among a record's, in any letter case."""

    def __init__(self, config: DataConfig) -> None:
        self._text, self.limit = config.text_field, config.max_record_chars
        pair = config.prompt_field or "prompt", config.completion_field or "completion"
        self._forms: list[tuple[str, ...]] = [(config.text_field,), (MESSAGES,)]
        self._forms.insert(0 if config.prompt_field or config.completion_field else 2, pair)

    def among(self, names: Collection[str], where: str) -> list[str] | None:
        for form in self._forms:
            found = [_alike(wanted, names, where) for wanted in form]
            if None not in found:
                return list(map(str, found))
        return None

    def require(self, names: Collection[str], where: str) -> list[str]:
        if (found := self.among(names, where)) is None:
            shown = ", ".join(repr(name[:40]) for name in list(names)[:20]) or "none"
            wanted = ", nor ".join(" and ".join(map(repr, form)) for form in self._forms)
            raise DataError(
                f"{where}: no field {wanted}. It has {shown}; name yours with data.text_field, "
                "or with data.prompt_field and data.completion_field."
            )
        return found

    def document(self, record: Any, where: str) -> Document | None:
        """None for one that is empty."""
        if not isinstance(record, Mapping):
            raise DataError(f'{where}: expected an object such as {{"{self._text}": "..."}}.')
        names = self.require(record, where)
        values = [record[name] for name in names]
        if _folded(names[0]) == MESSAGES != _folded(self._text) or any(map(_is_chat, values)):
            turns = [self._messages(record[name], name, where) for name in names]
            first_taught = len(turns[0]) if len(turns) > 1 else 0
            messages = [message for part in turns for message in part]
            tools = _parsed(record.get(TOOLS) or None, TOOLS, where)
            return Chat(messages, tools, first_taught, where) if messages else None
        *prompt, text = (self._string(record[name], name, where) for name in names)
        if not text.strip():
            return None
        return Pair(prompt[0], text) if prompt else Text([text])

    def _string(self, value: Any, name: str, where: str) -> str:
        if value is None:  # how a table's empty cell is exported
            return ""
        if not isinstance(value, str):
            shown = json.dumps(value, default=str)[:40]
            raise DataError(f"{where}: {name!r} must be a string, not {shown}.")
        require_size(len(value), self.limit, where)
        try:
            value.encode()
        except UnicodeEncodeError:
            raise DataError(f"{where}: the text holds half of a \\u surrogate pair.") from None
        return value

    def _messages(self, value: Any, name: str, where: str) -> list[Message]:
        turns = _parsed(value or [], name, where)
        if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
            raise DataError(f"{where}: {name!r} must be a list of objects with role and content.")
        messages = []
        for number, turn in enumerate(turns, start=1):
            # A table gives every message the keys that any has, with nulls.
            message = {_folded(key): value for key, value in turn.items() if value is not None}
            if not isinstance(role := message.get("role"), str) or not (
                {"content", "tool_calls"} & set(map(_folded, turn))
            ):
                raise DataError(
                    f"{where}: message {number} needs a role and a content. "
                    f"It has {', '.join(map(repr, turn)) or 'no keys'}."
                )
            content = message.get("content")
            if isinstance(content, list) and all(_is_text_part(part) for part in content):
                content = "".join(part["text"] for part in content)
            content = self._string(content, "content", f"{where}, message {number}")
            messages.append(message | {"role": _folded(role), "content": content})
        require_size(sum(len(message["content"]) for message in messages), self.limit, where)
        return messages


def _folded(name: str) -> str:
    return name.strip().casefold()


def _alike(wanted: str, names: Collection[str], where: str) -> str | None:
    alike = [name for name in names if name == wanted]
    alike = alike or [name for name in names if _folded(name) == _folded(wanted)]
    if len(alike) > 1:
        raise DataError(f"{where}: {' and '.join(map(repr, alike))} could each be {wanted!r}.")
    return alike[0] if alike else None


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _parsed(value: Any, name: str, where: str) -> Any:
    """A table's cell holds a list as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise DataError(f"{where}: {name!r} is a string, and not JSON ({error}).") from None
