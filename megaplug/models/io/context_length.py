"""A model's context, and its extension by RoPE scaling. The context grows as the factor does."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megaplug.errors import ConfigError

CONTEXT, ROPE = "max_position_embeddings", "rope_parameters"
_ORIGINAL, _UNSCALED = "original_max_position_embeddings", "default"
_BY_FACTOR = ("yarn", "linear", "llama3")  # the kinds that a larger factor alone takes further


class Scaling(NamedTuple):
    context: int
    kind: str
    factor: float

    @classmethod
    def of(cls, config: Any) -> "Scaling | None":
        """None for a model without RoPE, or with one for each type of layer."""
        rope, context = getattr(config, ROPE, None) or {}, getattr(config, CONTEXT, None)
        if "rope_type" not in rope or not context:
            return None
        factor = rope.get("factor") or context / rope.get(_ORIGINAL, context)
        return cls(context, rope["rope_type"], 1 if rope["rope_type"] == _UNSCALED else factor)


def extend_context(config: Any, given: Mapping[str, Any], saved: Scaling | None) -> None:
    """Checks and completes a config whose RoPE the user has `given` a kind or a factor."""
    asked = given.get(ROPE)
    if (
        saved is None
        or not isinstance(asked, Mapping)
        or not asked.keys() & {"factor", "rope_type"}
    ):
        return
    rope, kinds = config.rope_parameters, [_UNSCALED, *ROPE_INIT_FUNCTIONS]
    kind, factor = rope["rope_type"], asked.get("factor")
    if kind not in kinds:
        raise ConfigError(
            f"model.{ROPE}.rope_type cannot be {kind!r}. Allowed: {', '.join(kinds)}."
        )
    rope.pop("type", None)  # an older name of rope_type
    if factor is None:
        return
    if kind == _UNSCALED:
        raise ConfigError(f"model.{ROPE}.factor needs a rope_type, such as yarn or linear.")
    if not isinstance(factor, int | float) or factor < 1:
        raise ConfigError(f"model.{ROPE}.factor cannot be {factor!r}. Allowed: at least 1.")
    if kind == "yarn":
        rope.setdefault(_ORIGINAL, round(saved.context / saved.factor))
    if CONTEXT in given or kind not in _BY_FACTOR:
        return
    if saved.kind not in (_UNSCALED, kind):
        raise ConfigError(
            f"model.{ROPE}.rope_type cannot be {kind!r}: it would replace the {saved.kind} scaling "
            f"that the model was trained with. Allowed: {saved.kind}, with a factor above its "
            f"{saved.factor:g}, or any kind if you set model.{CONTEXT} too."
        )
    setattr(config, CONTEXT, round(saved.context * factor / saved.factor))


def advice_for(seq_len: int, config: Any) -> str:
    """How to extend the context that far, or nothing for a model without RoPE."""
    if not getattr(config, ROPE, None):
        return ""
    scaling = Scaling.of(config)
    # Phi-3's config takes any scaling for LongRoPE, which needs a factor for each channel.
    if (
        scaling is None
        or scaling.kind not in (_UNSCALED, *_BY_FACTOR)
        or hasattr(config, _ORIGINAL)
    ):
        return f" To extend it, set model.{CONTEXT}, and a model.{ROPE} that reaches so far."
    kind = "yarn" if scaling.kind == _UNSCALED else scaling.kind
    factor = float(scaling.factor * -(-seq_len // scaling.context))
    return f" To extend it, add '+model.{ROPE}={{rope_type: {kind}, factor: {factor}}}'."
