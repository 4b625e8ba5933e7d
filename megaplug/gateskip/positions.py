"""Which positions of a forward pass are real tokens, and which open a document."""

from typing import Any

import torch
from torch import Tensor


def real_and_first(inputs: dict[str, Any], cache: Any) -> tuple[Tensor, Tensor]:
    """Two (batch, seq) masks, from the arguments that a model's decoder is called with.

    A document's first token is the one that all later tokens attend to most, so it never skips.
    """
    tokens = inputs.get("input_ids")
    tokens = inputs["inputs_embeds"] if tokens is None else tokens
    batch, length = tokens.shape[:2]

    mask = inputs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        mask = mask.bool()  # covers the cached tokens too
        real = mask[:, -length:]
        first = (mask.cumsum(1) == 1)[:, -length:]
    else:
        real = torch.ones((batch, length), dtype=torch.bool, device=tokens.device)
        cached = 0 if cache is None else cache.get_seq_length()
        first = torch.arange(length, device=tokens.device) + cached == 0

    positions = inputs.get("position_ids")
    if positions is not None and positions.ndim == 2:
        first = first | (positions == 0)
    return real, first & real
