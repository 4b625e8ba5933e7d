"""A chat as the model's template writes it, and where in that the assistant speaks.

Few templates mark the assistant's turns, and many write a turn differently once others follow it.
So each turn is found by writing the whole chat again with a marker in its place: the turn is what
differs, and the special token that ends it.
"""

import re
from typing import Any

from megaplug.data.documents import Chat
from megaplug.data.values import Message
from megaplug.errors import DataError

Span = tuple[int, int]  # of characters

_MARKER = "\ue000\ue001\ue000"


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
        self._closing = re.compile(rf"\s*({'|'.join(map(re.escape, added)) or '(?!)'})")

    def written(self, chat: Chat) -> tuple[str, list[Span], bool]:
        """The text, its spans to learn, and whether it ends on a turn that nothing closes."""
        if not self._tokenizer.chat_template:
            raise DataError(
                f"{chat.where} is a chat, but the tokenizer has no chat template. Use an instruct "
                "model, or its tokenizer through model.tokenizer_name_or_path."
            )
        whole, spans, open_ended = self._render(chat, chat.messages), [], False
        for at in chat.taught:
            marked = [*chat.messages]
            if marked[at].get("tool_calls"):
                marked[at] = {"role": "assistant", "content": marked[at]["content"]}
                if self._render(chat, marked) == whole:
                    raise DataError(
                        f"{chat.where}: message {at + 1} calls a tool, and the chat template does "
                        "not write such calls. Use a tokenizer whose template does."
                    )
            marked[at] = {"role": "assistant", "content": _MARKER}
            before, *after = self._render(chat, marked).split(_MARKER)
            if len(after) != 1:
                raise DataError(
                    f"{chat.where}: the chat template writes message {at + 1} {len(after)} times, "
                    "so its tokens cannot be told."
                )
            start = _shared(whole, before)
            end = len(whole) - _shared(whole[start:][::-1], after[0][::-1])
            closing = self._closing.match(whole, end)
            spans.append((start, closing.end() if closing else end))
            open_ended = closing is None and at == len(chat.messages) - 1
        if open_ended:
            whole = whole[: spans[-1][1]]
        return whole, spans, open_ended

    def _render(self, chat: Chat, messages: list[Message]) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(messages, chat.tools, tokenize=False)
            text.encode()
        except Exception as error:  # a template raises what it likes
            raise DataError(f"{chat.where}: the chat template refuses it: {error}") from None
        return text


def _shared(text: str, opening: str) -> int:
    """The length of their common start."""
    if text.startswith(opening):
        return len(opening)
    pairs = enumerate(zip(text, opening, strict=False))
    return next((at for at, (one, other) in pairs if one != other), len(text))
