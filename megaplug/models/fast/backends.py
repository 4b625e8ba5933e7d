"""Attention kernels, handed to a model through transformers' own interfaces.

They compute what `sdpa` does. Knowing how our batches are laid out, they need not look at a mask,
which would make the host wait for the device.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from megaplug.base.causal_lm import CausalLM
from megaplug.errors import UnsupportedModelError
from megaplug.kernels.block_choice import spans_of
from megaplug.kernels.packed_attention import HEAD_LIMIT, HEAD_STEP, packed_attention
from megaplug.kernels.support import is_supported, is_supported_in_graph
from megaplug.kernels.token_attention import token_attention
from megaplug.models.experts.backend import EXPERTS
from megaplug.models.modes import evaluating

log = logging.getLogger(__name__)

PADDED = "megaplug_rows"  # for sequences padded on the right, without a cache
PACKED = "megaplug_packed"  # for packed sequences, with the bounds of their documents
DECODING = "megaplug_decoding"
# On an attention module whose gate skips: a function that gives (batch,) zeros for the skipped
# sequences, or False if the host knows that all are.
KEPT_TOKENS = "kept_tokens"
LONGEST_MASKED = 4096  # queries


def mixes_by_attention_alone(model: CausalLM) -> bool:
    """Whether tokens meet only in attention, and its kernel is ours to choose."""
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    return (
        getattr(model, "_supports_attention_backend", False)
        and model._supports_sdpa
        and not getattr(model, "_is_stateful", False)
        and kinds <= {"full_attention", "sliding_attention"}
        and not any(isinstance(module, nn.Conv1d) for module in model.modules())
    )


@contextmanager
def using(model: CausalLM, attention: str | None) -> Iterator[None]:
    """Runs the model with our experts in place of transformers' default, and with `attention`."""
    config = model.config
    before = config._attn_implementation, config._experts_implementation
    config._attn_implementation = attention or before[0]
    # transformers has other ways for quantized experts, and for GPUs without grouped_mm.
    plain = before[1] in ("auto", "grouped_mm") and not getattr(model, "is_quantized", False)
    if plain and (model.device.type != "cuda" or is_supported(model.device)):
        config._experts_implementation = EXPERTS
    try:
        yield
    finally:
        config._attn_implementation, config._experts_implementation = before


def dry_run(meta_model: CausalLM, attention: str, training: bool, **inputs: Any) -> None:
    """Lets `attention` refuse a model before its weights are read."""
    try:
        with evaluating(meta_model), using(meta_model, attention):
            meta_model.train(training)(**inputs, use_cache=False)
    except UnsupportedModelError:
        raise
    except Exception as error:  # not all models run without weights, and the first pass checks too
        log.debug("The dry run of %s did not reach its end: %s", attention, error)


@contextmanager
def right_padded(model: CausalLM) -> Iterator[None]:
    """For our own batches. sdpa's mask for their padding would grow with the square of a row."""
    config, before = model.config, model.config._attn_implementation
    if before == "sdpa" and mixes_by_attention_alone(model):
        config._attn_implementation = PADDED
    try:
        yield
    finally:
        config._attn_implementation = before


def _padded_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> Any:
    if attention_mask is not None and attention_mask.ndim == 1:
        return _sliding_attention(module, query, key, value, len(attention_mask), kwargs)
    # In fp32 on a GPU, the only kernel for heads that share their keys stores every score.
    if query.is_cuda and query.dtype == torch.float32 and attention_mask is None:
        group = query.shape[1] // key.shape[1]
        key, value = (part.repeat_interleave(group, 1) for part in (key, value))
        kwargs.setdefault("is_causal", getattr(module, "is_causal", True))
        return sdpa_attention_forward(None, query, key, value, None, **kwargs)
    return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)


def _sliding_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, window: int, kwargs: Any
) -> Any:
    places, pieces = torch.arange(query.shape[2], device=query.device), []
    for span in spans_of(0, len(places), LONGEST_MASKED):
        seen = slice(max(span.start - window + 1, 0), span.stop)
        gaps = places[span, None] - places[seen]
        mask = (gaps >= 0) & (gaps < window)
        parts = query[:, :, span], key[:, :, seen], value[:, :, seen]
        pieces.append(sdpa_attention_forward(module, *parts, mask[None, None], **kwargs)[0])
    return torch.cat(pieces, 1), None


def _padded_mask(**arguments: Any) -> Tensor | None:
    """On a long row, a sliding window goes a span at a time. Its mask is then only its length."""
    window, length = arguments.get("local_size"), arguments["kv_length"]
    if (
        window
        and arguments.get("allow_is_causal_skip")
        and length > max(window, 2 * LONGEST_MASKED)
    ):
        return torch.ones(window, dtype=torch.bool, device=arguments["device"])
    return _right_padded_mask(**arguments)


def _right_padded_mask(**arguments: Any) -> Tensor | None:
    """No real token sees the padding on its right, so plain causal attention needs no mask."""
    window, causal = arguments.get("local_size"), arguments.get("allow_is_causal_skip")
    if causal and (window is None or arguments["kv_length"] <= window):
        return None
    if causal:  # with the padding hidden, a window could leave a query nothing to attend to
        arguments |= {"allow_is_causal_skip": False, "attention_mask": None}
    mask: Tensor | None = sdpa_mask(**arguments)
    return mask


def _packed_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> Any:
    """(batch, heads, seq, size) each. `cu_seq_lens_q` bounds the flattened batch's documents."""
    bounds, mask = kwargs.get("cu_seq_lens_q"), attention_mask
    if bounds is None or any(kwargs.get(name) is not None for name in ("softcap", "s_aux")):
        reason = "is not told where documents end" if bounds is None else "has a cap or a sink"
        raise UnsupportedModelError(
            f"data.packing cannot be true: this model's attention {reason}."
        )
    batch, _, length, size = query.shape
    plain = mask is None and not kwargs.get("dropout") and kwargs.get("position_bias") is None
    fits = size == value.shape[-1] <= HEAD_LIMIT and size % HEAD_STEP == 0
    if plain and fits and query.dtype == torch.bfloat16 and is_supported_in_graph(query.device):
        query, key, value = (part.transpose(1, 2).flatten(0, 1) for part in (query, key, value))
        scale = kwargs.get("scaling") or size**-0.5
        mixed = packed_attention(query, key, value, bounds, length, scale)
        return mixed.unflatten(0, (batch, length)), None

    positions = torch.arange(batch * length, device=query.device, dtype=bounds.dtype)
    documents = torch.searchsorted(bounds, positions, right=True).view(batch, 1, length)
    together = (documents[..., None] == documents[..., None, :]).tril()
    if mask is not None:
        together = torch.where(together, mask, False if mask.dtype == torch.bool else -torch.inf)
    return sdpa_attention_forward(module, query, key, value, together, **kwargs)


def _decoding_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> Any:
    """One token's heads that share their keys go in as one short sequence. With a mask,
    transformers would copy the whole cache for each of them."""
    (batch, heads, length, size), mask = query.shape, attention_mask
    if length > 1 or mask is None or mask.shape[1] > 1 or kwargs.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    ask = getattr(module, KEPT_TOKENS, None)
    if (kept := None if ask is None else ask()) is False:
        return value.new_zeros(batch, 1, heads, value.shape[-1]), None
    grouped = query.reshape(batch, key.shape[1], -1, size)
    mixed = token_attention(grouped, key, value, mask, kwargs.get("scaling") or size**-0.5, kept)
    return mixed.reshape(batch, 1, heads, -1), None


AttentionInterface.register(PACKED, _packed_attention)
AttentionMaskInterface.register(PACKED, _right_padded_mask)
AttentionInterface.register(PADDED, _padded_attention)
AttentionMaskInterface.register(PADDED, _padded_mask)
AttentionInterface.register(DECODING, _decoding_attention)
AttentionMaskInterface.register(DECODING, sdpa_mask)
