"""Which positions of a forward pass are real tokens, and which open a document."""

from typing import Any

import torch
from torch import Tensor


def real_positions(mask: Any, tokens: Tensor) -> Tensor:
    """(batch, seq): which of `tokens`, ids or embeddings, are not padding by `mask`."""
    if _marks_padding(mask):
        real: Tensor = mask[:, -tokens.shape[1] :].bool()  # the mask covers cached tokens too
        return real
    return torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)


def tokens_of(inputs: dict[str, Any]) -> Tensor:
    """The ids or the embeddings, from the arguments that a model's decoder is called with."""
    ids = inputs.get("input_ids")
    tokens: Tensor = inputs["inputs_embeds"] if ids is None else ids
    return tokens


def real_and_first(inputs: dict[str, Any], cache: Any) -> tuple[Tensor, Tensor]:
    """Two (batch, seq) masks: the real tokens, and those of them that open a document."""
    tokens, mask = tokens_of(inputs), inputs.get("attention_mask")
    real, length = real_positions(mask, tokens), tokens.shape[1]
    if _marks_padding(mask):
        first = (inputs["attention_mask"].bool().cumsum(1) == 1)[:, -length:]
    else:
        cached = 0 if cache is None else cache.get_seq_length()
        first = torch.arange(length, device=tokens.device) + cached == 0

    positions = inputs.get("position_ids")
    if positions is not None and positions.ndim == 2:
        first = first | (positions == 0)
    return real, first & real


def _marks_padding(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == 2
