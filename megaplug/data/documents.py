"""What a record holds: a text, a prompt and its completion, or a chat."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from megaplug.config import DataConfig
from megaplug.data.values import Message, folded, is_chat, is_null, messages_of, parsed, string_of
from megaplug.errors import DataError

TEXT, CHATS = "text", ("messages", "conversations")
_OF_A_CHAT = ("system", "tools")
# Their values are meant for training, so they are counted where they are not read.
_NOTABLE = (*CHATS, "completion", "input", "context", "system")
_OTHER_ROLES = ("system", "developer", "user", "tool", "function", "ipython")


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
    taught: list[int]  # the places of the messages to learn
    where: str


Document = Text | Pair | Chat


class Fields:
    """Finds the fields to read among a record's, in any letter case."""

    def __init__(self, config: DataConfig) -> None:
        self._text, self.limit = config.text_field, config.max_record_chars
        pair = config.prompt_field or "prompt", config.completion_field or "completion"
        # Once fields are named no others are tried, or a slip would train on the wrong ones.
        named: list[tuple[str, ...]] = [pair] * bool(config.prompt_field or config.completion_field)
        named += [(config.text_field,)] * (config.text_field != TEXT)
        self._forms = named or [(TEXT,), *((name,) for name in CHATS), pair]

    def among(self, names: Collection[str], where: str) -> list[str] | None:
        return next(self._forms_among(names, where), None)

    def require(self, names: Collection[str], where: str) -> list[str]:
        if (found := self.among(names, where)) is None:
            shown = ", ".join(repr(name[:40]) for name in list(names)[:20]) or "none"
            wanted = ", nor ".join(" and ".join(map(repr, form)) for form in self._forms)
            raise DataError(
                f"{where}: no field {wanted}. It has {shown}; name yours with data.text_field, "
                "or with data.prompt_field and data.completion_field."
            )
        return found

    def columns(self, names: Collection[str], where: str) -> list[str]:
        """Those of a table that `document` may look at."""
        self.require(names, where)
        wanted = {folded(name) for form in (*self._forms, _OF_A_CHAT, _NOTABLE) for name in form}
        return [name for name in names if folded(name) in wanted]

    def document(self, record: Any, where: str, left_out: Counter[str]) -> Document | None:
        """None for one that is empty."""
        if not isinstance(record, Mapping):
            raise DataError(f'{where}: expected an object such as {{"{self._text}": "..."}}.')
        names = self.require(record, where)
        if is_null(record[names[-1]]):  # a merged table has every form's columns
            forms = self._forms_among(record, where)
            names = next((form for form in forms if not is_null(record[form[-1]])), names)
        rest = {folded(name): value for name, value in record.items() if name not in names}
        found: Document | None = None
        named_a_chat = folded(names[0]) in CHATS and folded(names[0]) != folded(self._text)
        if named_a_chat or any(is_chat(record[name]) for name in names):
            turns = [messages_of(record[name], name, where, self.limit) for name in names]
            system, tools = (rest.pop(name, None) for name in _OF_A_CHAT)
            found = self._chat(turns, system, parsed(tools, "tools", where), where, left_out)
        else:
            *prompt, text = (string_of(record[name], name, where, self.limit) for name in names)
            if text.strip():
                found = Pair(prompt[0], text) if prompt else Text([text])
        for name in _NOTABLE:
            if isinstance(value := rest.get(name), str | list) and value:
                left_out[f"values of {name!r}, a field that is not read"] += 1
        return found

    def _forms_among(self, names: Collection[str], where: str) -> Iterator[list[str]]:
        for form in self._forms:
            found = [_alike(wanted, names, where) for wanted in form]
            if None not in found:
                yield list(map(str, found))

    def _chat(
        self, turns: list[list[Message]], system: Any, tools: Any, where: str, left: Counter[str]
    ) -> Chat | None:
        """Of two lists of `turns` the first is a prompt, whoever speaks in it."""
        if not (messages := [message for part in turns for message in part]):
            return None
        system = string_of(system, "system", where, self.limit)
        if system.strip() and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        taught = []
        for at in range(len(messages) - len(turns[-1]), len(messages)):
            if (message := messages[at])["role"] != "assistant":
                if message["role"] not in _OTHER_ROLES:
                    left["turns of an unknown role from the loss"] += 1
            elif message.get("weight") == 0:
                left["turns of weight 0 from the loss"] += 1
            elif message["content"].strip() or message.get("tool_calls"):
                taught.append(at)
            else:
                left["empty replies from the loss"] += 1
        return Chat(messages, tools, taught, where)


def _alike(wanted: str, names: Collection[str], where: str) -> str | None:
    alike = [name for name in names if name == wanted]
    alike = alike or [name for name in names if folded(name) == folded(wanted)]
    if len(alike) > 1:
        raise DataError(f"{where}: {' and '.join(map(repr, alike))} could each be {wanted!r}.")
    return alike[0] if alike else None
