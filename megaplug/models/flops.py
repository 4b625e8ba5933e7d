"""Counts the FLOPs that one token needs, whatever the kernels really do."""

from typing import Any

from torch import nn

from megaplug.base.causal_lm import CausalLM
from megaplug.models.nf4 import CODES, SCALES
from megaplug.models.structure import find_blocks


def training_flops(model: CausalLM, document_tokens: float) -> float:
    """FLOPs of a forward and backward pass for one token: 6 a weight, or 4 if it is frozen."""
    return _flops(model, document_tokens, trained=6, frozen=4)


def inference_flops(model: CausalLM, document_tokens: float) -> float:
    return _flops(model, document_tokens, trained=2, frozen=2)


def _flops(model: CausalLM, document_tokens: float, trained: int, frozen: int) -> float:
    """Matmuls of the blocks and the head, and causal attention over documents of that length.

    Of stacked experts only the chosen count.
    """
    config, blocks = model.config.get_text_config(), find_blocks(model)[1]
    head = model.get_output_embeddings()
    matrices = [*blocks.named_parameters(), *(head or nn.Module()).named_parameters()]
    flops = 0.0
    for name, weight in matrices:
        used = float(weight.numel()) if weight.ndim > 1 else 0.0
        if name.endswith((CODES, SCALES)):  # two weights to a byte
            used *= 2 * weight.element_size() * name.endswith(CODES)
        if weight.ndim == 3 and "experts" in name:
            key = "mova_num_experts_per_tok" if "v_experts" in name else "num_experts_per_tok"
            used *= getattr(config, key, len(weight)) / len(weight)
        flops += used * (trained if weight.requires_grad else frozen)

    heads = getattr(config, "num_attention_heads", 0)
    for block in blocks if heads else ():
        sizes: Any = (part.head_dim for part in block.modules() if hasattr(part, "head_dim"))
        flops += trained * heads * next(sizes, config.hidden_size // heads) * document_tokens
    return flops
