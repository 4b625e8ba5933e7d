"""Finds what a record holds: a text, a prompt and its completion, or a chat.

Datasets name their fields in a few usual ways, which are tried in turn unless the user names the
fields. A record that could be read in two ways is refused, since a wrong guess would silently train
on the wrong text.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from megaplug.config import DataConfig
from megaplug.data.messages import Message, holds_messages, messages_of, tools_of
from megaplug.data.sources.values import fold_name, is_empty, parse_cell, string_of
from megaplug.errors import DataError

CHATS, INSTRUCTION = ("messages", "conversations"), "instruction"
_FORMS = [
    ("text",),
    *((name,) for name in CHATS),
    ("prompt", "completion"),
    (INSTRUCTION, "output"),
    (INSTRUCTION, "response"),
]
_OF_A_CHAT = ("system", "system_prompt", "tools", "functions", "chat_template_kwargs")
_OF_AN_INSTRUCTION = ("input", "context", "history")
# These fields are meant for training, so none is passed over unless the user has named others.
_NOTABLE = (*CHATS, "completion", "input", "context", "system", "system_prompt", "reasoning")


class MissingFieldError(DataError):
    """A record or a table has none of the fields that are read."""


@dataclass(frozen=True)
class Text:
    parts: Iterable[str]  # a file's parts come as it is read


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None
    options: dict[str, Any]  # the template's variables, such as enable_thinking
    replies: list[int]  # the places of the messages to learn
    where: str
    without_template: Pair | None = None  # for a tokenizer that has none


Document = Text | Pair | Chat


class Fields:
    """Finds the fields to read among a record's, in any letter case."""

    def __init__(self, config: DataConfig) -> None:
        self.limit, self._as_chat = config.max_record_chars, config.chat
        pair = config.prompt_field or "prompt", config.completion_field or "completion"
        # Once fields are named no others are tried, or a slip would train on the wrong ones.
        named: list[tuple[str, ...]] = [pair] * bool(config.prompt_field or config.completion_field)
        named += [(config.text_field,)] if config.text_field else []
        self._forms, self._named = named or _FORMS, bool(named)

    def _refuse_preferences(self, names: Collection[str], where: str) -> None:
        """Such data often has a `prompt` or `messages` too, which would be learned alone."""
        if not self._named and {"chosen", "rejected"} <= set(map(fold_name, names)):
            raise DataError(
                f"{where} has 'chosen' and 'rejected', and megaplug has no preference trainer. Use "
                "TRL's DPOTrainer, as examples/with_dpo.py does. To fine-tune on the chosen "
                "replies alone, set data.completion_field=chosen, or data.text_field=chosen if "
                "they hold the prompts too."
            )

    def among(self, names: Collection[str], where: str) -> list[str] | None:
        return next(self._forms_among(names, where), None)

    def require(self, names: Collection[str], where: str) -> list[str]:
        if (found := self.among(names, where)) is None:
            shown = ", ".join(repr(name[:40]) for name in list(names)[:20]) or "none"
            raise MissingFieldError(
                f"{where}: no field {', nor '.join(map(_listed, self._forms))}. It has {shown}; "
                "name yours with data.text_field, or with data.prompt_field and "
                "data.completion_field."
            )
        return found

    def columns(self, names: Collection[str], where: str) -> list[str]:
        """The columns of a table that `document` may look at."""
        self.require(names, where)
        forms = *self._forms, _OF_A_CHAT, _OF_AN_INSTRUCTION, _NOTABLE
        wanted = {fold_name(name) for form in forms for name in form}
        return [name for name in names if fold_name(name) in wanted]

    def document(self, record: Any, where: str, left_out: Counter[str]) -> Document | None:
        """Reads a record, or a bare text or list of messages. Returns None if it is empty."""
        if isinstance(record, str):
            text = string_of(record, "text", where, self.limit)
            return Text([text]) if text.strip() else None
        if isinstance(record, list):
            turns = messages_of(record, "a line's list", where, self.limit)
            return self._chat([turns], {}, where, left_out)
        if not isinstance(record, Mapping):
            raise DataError(f'{where}: expected an object such as {{"text": "..."}}.')
        names = self._form_of(record, where)
        rest = {fold_name(k): v for k, v in record.items() if k not in names and not is_empty(v)}
        found = self._read({name: record[name] for name in names}, rest, where, left_out)
        for name in _NOTABLE:
            if name in rest:
                if not self._named:
                    raise _ambiguous(where, names, f"{name!r} would not be read with it")
                left_out[f"values of {name!r}, a field that is not named"] += 1
        return found

    def _form_of(self, record: Mapping[str, Any], where: str) -> list[str]:
        """The fields that this record fills. A merged table has the columns of every form."""
        forms = [*self._forms_among(record, where)] or [self.require(record, where)]
        filled = [form for form in forms if not is_empty(record[form[-1]])]
        if len(filled) > 1:
            raise _ambiguous(where, filled[0], f"{_listed(filled[1])} could be read as well")
        return (filled or forms)[0]

    def _forms_among(self, names: Collection[str], where: str) -> Iterator[list[str]]:
        self._refuse_preferences(names, where)
        for form in self._forms:
            found = [_alike(wanted, names, where) for wanted in form]
            if None not in found:
                yield list(map(str, found))

    def _read(
        self, values: dict[str, Any], rest: dict[str, Any], where: str, left_out: Counter[str]
    ) -> Document | None:
        """Builds the document, and takes out of `rest` the other fields that it reads."""
        (name, first), last = next(iter(values.items())), [*values.values()][-1]
        # A completion that only spells a list of messages is a text to learn.
        is_chat = holds_messages(first) or (isinstance(last, list) and holds_messages(last))
        if is_chat or fold_name(name) in CHATS:
            roles = zip(values.items(), ("user", "assistant"), strict=False)
            turns = [self._turns(*item, role, len(values) > 1, where) for item, role in roles]
            return self._chat(turns, rest, where, left_out)
        *prompt, text = (string_of(value, key, where, self.limit) for key, value in values.items())
        if not text.strip():
            rest.clear()
            return None
        if prompt and fold_name(name) == INSTRUCTION:
            return self._instruction(prompt[0], text, rest, where, left_out)
        if prompt and self._as_chat:
            chat = [{"role": "user", "content": prompt[0]}, {"role": "assistant", "content": text}]
            return self._chat([chat], rest, where, left_out, Pair(prompt[0], text))
        return Pair(prompt[0], text) if prompt else Text([text])

    def _turns(self, name: str, value: Any, role: str, paired: bool, where: str) -> list[Message]:
        """Beside a list of messages, the other half of a pair may be a plain text."""
        if paired and not is_empty(value) and not holds_messages(value):
            value = [{"role": role, "content": value}]
        return messages_of(value, name, where, self.limit)

    def _instruction(
        self, instruction: str, reply: str, rest: dict[str, Any], where: str, left: Counter[str]
    ) -> Chat | None:
        """Reads Alpaca's format, in which the input is a part of the question."""
        given = [string_of(rest.pop(n, None), n, where, self.limit) for n in ("input", "context")]
        history = parse_cell(rest.pop("history", None), "history", where) or []
        if not isinstance(history, list) or any(
            not isinstance(turn, list | tuple) or len(turn) != 2 for turn in history
        ):
            raise DataError(f"{where}: 'history' must be a list of [question, reply] pairs.")
        turns = [
            {"role": role, "content": string_of(content, "history", where, self.limit)}
            for exchange in (*history, (_paragraphs(instruction, *given), reply))
            for role, content in zip(("user", "assistant"), exchange, strict=True)
        ]
        prompt = _paragraphs(
            string_of(rest.get("system", rest.get("system_prompt")), "system", where, self.limit),
            f"### Instruction:\n{instruction}",
            *(f"### Input:\n{one}" for one in given if one.strip()),
            "### Response:\n",
        )
        return self._chat([turns], rest, where, left, None if history else Pair(prompt, reply))

    def _chat(
        self,
        turns: list[list[Message]],
        rest: dict[str, Any],
        where: str,
        left_out: Counter[str],
        without_template: Pair | None = None,
    ) -> Chat | None:
        """Builds a chat. Of two lists of `turns` the first is a prompt, whoever speaks in it."""
        system, system_prompt, tools, functions, options = (
            rest.pop(name, None) for name in _OF_A_CHAT
        )
        if not (messages := [message for part in turns for message in part]):
            return None
        system = string_of(system or system_prompt, "system", where, self.limit)
        if system.strip() and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        replies = []
        for at in range(len(messages) - len(turns[-1]), len(messages)):
            if (message := messages[at])["role"] != "assistant":
                continue
            if message.pop("weight", 1) == 0:
                left_out["replies of weight 0"] += 1
            elif not (message["content"].strip() or message.get("tool_calls")):
                left_out["empty replies"] += 1
            elif at == 0:
                left_out["replies that open a chat, and so have no prompt"] += 1
            else:
                replies.append(at)
        tools = tools_of(tools or functions, where)
        options = parse_cell(options, "chat_template_kwargs", where) or {}
        if not isinstance(options, dict):
            raise DataError(f"{where}: 'chat_template_kwargs' must be an object.")
        return Chat(messages, tools, options, replies, where, without_template)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text.strip())


def _listed(form: Iterable[str]) -> str:
    return " and ".join(map(repr, form))


def _ambiguous(where: str, form: list[str], rival: str) -> DataError:
    keys = ("text",) if len(form) == 1 else ("prompt", "completion")
    example = " ".join(f"data.{key}_field={name}" for key, name in zip(keys, form, strict=True))
    return DataError(
        f"{where} has {_listed(form)}, and {rival}. Name what to learn with data.text_field, or "
        f"with data.prompt_field and data.completion_field, as in {example}."
    )


def _alike(wanted: str, names: Collection[str], where: str) -> str | None:
    alike = [name for name in names if name == wanted]
    alike = alike or [name for name in names if fold_name(name) == fold_name(wanted)]
    if len(alike) > 1:
        raise DataError(f"{where}: {' and '.join(map(repr, alike))} could each be {wanted!r}.")
    return alike[0] if alike else None
