"""Chooses the attention kernel that a model is loaded with."""

import logging

import torch
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

from megaplug.base.causal_lm import CausalLM
from megaplug.models.fast import backends, native_sparse

log = logging.getLogger(__name__)


def usable_attention(name: str, model: CausalLM, device: torch.device, dtype: torch.dtype) -> str:
    """The attention implementation `name`, or its fallback where it cannot run.

    With our native-sparse, a model is loaded dense. Only training and one score switch to it.
    """
    if native_sparse.is_ours(name):
        check_sparse(model, training=False)
        name = "sdpa"
    if name.startswith("flash") and (
        reason := _flash_unsupported_reason(name, type(model), device, dtype)
    ):
        fallback = "eager" if _sdpa_unsupported_reason(model) else "sdpa"
        # Flash attention is the default, so on a CPU nobody has asked for it.
        level = logging.INFO if device.type == "cuda" else logging.DEBUG
        log.log(level, "Using %s attention: %s %s.", fallback, name, reason)
        return fallback
    if name == "sdpa" and (reason := _sdpa_unsupported_reason(model)):
        log.info("Using eager attention: sdpa %s.", reason)
        return "eager"
    return name


def check_sparse(meta_model: CausalLM, training: bool) -> None:
    """Refuses a model that native-sparse cannot serve, by trying a row that is long enough."""
    if not backends.mixes_by_attention_alone(meta_model):
        raise native_sparse.unsupported(
            f"{type(meta_model).__name__} has recurrent, convolutional or chunked layers, or "
            "attention that transformers cannot run as sdpa through its AttentionInterface"
        )
    length = native_sparse.pattern_of(meta_model.config).dense_length + 1
    ids = torch.zeros(1, length, dtype=torch.int64, device="meta")
    inputs = {"input_ids": ids, "attention_mask": ids + 1}
    backends.dry_run(meta_model, native_sparse.OWN_BATCHES, training, **inputs)


def _sdpa_unsupported_reason(model: CausalLM) -> str | None:
    if not model._supports_sdpa:
        return f"is not supported by {type(model).__name__}"
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        return "would leave out the model's soft cap on attention logits"
    return None


def _flash_unsupported_reason(
    name: str, model_class: type, device: torch.device, dtype: torch.dtype
) -> str | None:
    third = name == "flash_attention_3"
    if device.type != "cuda":
        return "needs a GPU"
    if dtype == torch.float32:
        return "needs half precision"
    if not (is_flash_attn_3_available() if third else is_flash_attn_2_available()):
        return "is not installed"
    if torch.cuda.get_device_capability(device)[0] < (9 if third else 8):
        return "needs a newer GPU"
    if not getattr(model_class, "_supports_flash_attn", False):
        return f"is not supported by {model_class.__name__}"
    return None
