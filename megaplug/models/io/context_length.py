"""A model's context, and its extension by RoPE scaling."""

from collections.abc import Mapping
from typing import Any

from megaplug.errors import ConfigError

CONTEXT, ORIGINAL, ROPE = (
    "max_position_embeddings",
    "original_max_position_embeddings",
    "rope_parameters",
)
_FROM_ORIGINAL = ("yarn", "llama3", "longrope")  # the kinds that scale from the first context


def extend_context(config: Any, given: Mapping[str, Any], saved_context: int | None) -> None:
    """Completes a config whose RoPE the user has `given` a factor. The context then grows by it."""
    if not isinstance(asked := given.get(ROPE), Mapping) or "factor" not in asked:
        return
    rope = config.rope_parameters
    if (kind := rope.get("rope_type")) == "default":
        raise ConfigError(f"model.{ROPE}.factor needs a rope_type, such as yarn or linear.")
    if saved_context is None or not isinstance(rope["factor"], int | float):
        return
    if kind in _FROM_ORIGINAL:
        rope.setdefault(ORIGINAL, saved_context)
    if CONTEXT not in given and kind != "dynamic":  # which scales from that very key
        grown = int(rope["factor"] * rope.get(ORIGINAL, saved_context))
        config.max_position_embeddings = max(grown, saved_context)


def advice_for(seq_len: int, context: int, config: Any) -> str:
    """How to extend the context that far, or nothing for a model without RoPE."""
    if "rope_type" not in (rope := getattr(config, ROPE, None) or {}):
        return ""
    factor = -(-seq_len // rope.get(ORIGINAL, context))
    return f" To extend it, add '+model.{ROPE}={{rope_type: yarn, factor: {factor}.0}}'."
