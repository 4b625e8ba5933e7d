"""Offers native-sparse attention to transformers, under that name. Importing this registers it.

A mask over all pairs of tokens would not fit a long row. So the mask that a layer gets is only
(batch, seq) marks, or (batch, 1, seq) if the layer has a sliding window. A pass that continues from
a cache is left to sdpa.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, GenerationMixin
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from megaplug.base.callers import frames_of
from megaplug.config.checking import section
from megaplug.config.native_sparse import NativeSparseConfig
from megaplug.errors import ConfigError, UnsupportedModelError
from megaplug.kernels.block_choice import Pattern
from megaplug.kernels.sparse_attention import DENSE, HEAD_LIMIT, sparse_attention

NAME = "native-sparse"
OWN_BATCHES = "megaplug_sparse"  # the same for our own batches, whose padding needs no mask
KEY = "native_sparse"  # of the model's config
_PADDING, _TOKEN, _OPENING = range(3)
_EXTRAS = {
    "dropout": "dropout. Set the config's attention_dropout, or GPT-2's attn_pdrop, to 0",
    "softcap": "a soft cap",
    "s_aux": "learned sinks",
    "position_bias": "a position bias",
}


def is_ours(name: str) -> bool:
    """Whether it is native-sparse, and no user or model has registered another kernel as that."""
    return name == NAME and ALL_ATTENTION_FUNCTIONS.get(NAME) is _attention


def pattern_of(config: Any, changes: Mapping[str, int] | None = None) -> Pattern:
    """That of a model's config, checked."""
    if not isinstance(keys := getattr(config, KEY, None) or {}, Mapping):
        raise ConfigError(f"{KEY} cannot be {keys!r}. Allowed: a dict.")
    saved = section(KEY, NativeSparseConfig, keys)
    pattern = Pattern(**saved.given() | dict(changes or {}))
    if pattern.window % pattern.block_size:
        raise ConfigError(
            f"{KEY}.window cannot be {pattern.window}. Allowed: a multiple of the block size, "
            f"{pattern.block_size}."
        )
    return pattern


def set_pattern(config: Any, changes: NativeSparseConfig) -> None:
    """Whole, so that the model is saved with it, whatever a later release's defaults are."""
    try:
        setattr(config, KEY, pattern_of(config, changes.given())._asdict())
    except ConfigError as error:
        raise ConfigError(f"model.{error}") from None


def unsupported(reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"native-sparse cannot serve this model: {reason}.")


def _checked_marks(real: Tensor | None, opens: bool, arguments: Mapping[str, Any]) -> Tensor | None:
    """`real` marks the tokens that are not padding. `opens` has the mask say where documents do."""
    config, window = arguments["config"], arguments.get("local_size")
    if not torch.compiler.is_compiling():
        pattern_of(config)
    if window not in (None, getattr(config, "sliding_window", None)):
        raise unsupported("its attention is chunked")
    if arguments.get("use_vmap") or "allow_is_bidirectional_skip" in arguments:
        raise unsupported("its mask is not plainly causal")
    batch, length, device = (arguments[key] for key in ("batch_size", "kv_length", "device"))
    slides = window is not None and window < length
    if real is None and not opens and not slides:
        return None
    marks = torch.full((batch, length), _TOKEN, device=device)
    if opens:  # a token opens a document if it may not see the one before it
        rows, places = (torch.arange(count, device=device) for count in (batch, length))
        pairs = rows[:, None], rows[:1], places[None], (places[None] - 1).clamp(min=0)
        marks = marks.where(arguments["mask_function"](*pairs), _OPENING)
    if real is not None:
        marks = marks.where(real.flatten(1)[:, -length:].bool(), _PADDING)
    return marks[:, None] if slides else marks


def _mask(**arguments: Any) -> Any:
    if not is_ours(NAME):
        return None  # as for any kernel that has no mask function
    if arguments["q_length"] != arguments["kv_length"]:
        return sdpa_mask(**arguments)
    may_be_packed = not arguments.get("allow_is_causal_skip", True)
    return _checked_marks(arguments["attention_mask"], may_be_packed, arguments)


def _is_generating(kwargs: Mapping[str, Any]) -> bool:
    """Not every model tells its attention that it fills a cache."""
    if torch.is_grad_enabled():
        return False
    if kwargs.get("use_cache") or torch.compiler.is_compiling():
        return bool(kwargs.get("use_cache"))
    return any(isinstance(f.f_locals.get("self"), GenerationMixin) for f in frames_of("generate"))


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> Any:
    """(batch, heads, seq, size) each."""
    _check_call(module, query, key, value, kwargs)
    marks, length = attention_mask, query.shape[2]
    if length != key.shape[2]:
        return sdpa_attention_forward(module, query, key, value, marks, **kwargs)
    config: Any = module.config
    saved = getattr(config, KEY, None) or {}
    pattern = Pattern(**{name: size for name, size in saved.items() if size is not None})
    pattern = DENSE if _is_generating(kwargs) else pattern
    if marks is not None and marks.ndim == 4:
        if length > pattern.dense_length:
            raise UnsupportedModelError(
                "native-sparse cannot take a mask over all pairs of tokens, from you or from the "
                "model. Mark padding by a (batch, seq) mask, and documents by position_ids."
            )
        return sdpa_attention_forward(module, query, key, value, marks, **kwargs)
    if slides := marks is not None and marks.ndim == 3:
        marks = marks[:, 0]
    if query.is_meta:
        return query.transpose(1, 2), None
    if torch.is_autocast_enabled(device := query.device.type):  # RoPE leaves two of them in fp32
        query, key, value = (t.to(torch.get_autocast_dtype(device)) for t in (query, key, value))

    parts, opens = [t.transpose(1, 2) for t in (query, key, value)], _openings(query, marks, kwargs)
    places = torch.arange(length, device=query.device, dtype=torch.int32)
    if marks is not None:  # the padding goes to the end, where no token sees it
        rows = torch.arange(len(query), device=query.device)[:, None]
        order = (marks == _PADDING).argsort(dim=1, stable=True)
        *parts, opens = (part[rows, order] for part in (*parts, opens))
    starts = places.where(opens, 0).cummax(1).values
    if slides:  # such a layer is sparse already
        starts, pattern = starts.maximum(places - config.sliding_window + 1), DENSE
    query, key, value = parts
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    mixed = sparse_attention(query, key, value, starts, pattern, scale)
    return (mixed if marks is None else mixed[rows, order.argsort(dim=1)]).contiguous(), None


def _check_call(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, kwargs: Mapping[str, Any]
) -> None:
    for name, what in _EXTRAS.items():
        if isinstance(extra := kwargs.get(name), Tensor) or extra:
            raise unsupported(f"its attention has {what}")
    if kwargs.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise unsupported("its attention is not causal")
    if not hasattr(module, "config"):
        raise unsupported("its attention has no config to read the pattern from")
    if not key.shape[-1] == value.shape[-1] <= HEAD_LIMIT:
        raise unsupported(
            f"its keys have {key.shape[-1]} channels and its values {value.shape[-1]}, and both "
            f"must have the same number, up to {HEAD_LIMIT}"
        )


def _openings(query: Tensor, marks: Tensor | None, kwargs: Mapping[str, Any]) -> Tensor:
    """(batch, seq): the tokens that open a document, by any of the ways to say so."""
    batch, _, length, _ = query.shape
    opens = query.new_zeros(batch * length + 1, dtype=torch.bool)
    if (bounds := kwargs.get("cu_seq_lens_q")) is not None:
        opens = opens.index_fill(0, bounds.long(), True)
    opens = opens[:-1].view(batch, length)
    if (positions := kwargs.get("position_ids")) is not None and positions.ndim == 2:
        opens = opens | (positions == 0)
    return opens if marks is None else opens | (marks == _OPENING)


AttentionInterface.register(OWN_BATCHES, _attention)
AttentionMaskInterface.register(OWN_BATCHES, lambda **given: _checked_marks(None, False, given))
if NAME not in itertools.chain(ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS):
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask)
