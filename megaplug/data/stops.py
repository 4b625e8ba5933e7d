"""The tokens at which a model stops writing."""

from collections.abc import Iterable
from typing import Any

from megaplug.data.templates import Template


def stop_ids(tokenizer: Any, declared: int | Iterable[int] | None = None) -> list[int]:
    """Those that training teaches, a chat's first, and then those that the model has `declared`."""
    taught = [*tokenizer.convert_tokens_to_ids(Template(tokenizer).stop_tokens)]
    others = [declared] if isinstance(declared, int) else declared or ()
    ids = [*taught, tokenizer.eos_token_id, *others]
    return [index for index in dict.fromkeys(ids) if index is not None]
