"""Removes whole layers, which any loader can run and any architecture express."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from megaplug.base.causal_lm import CausalLM
from megaplug.config import ExportConfig
from megaplug.errors import ExportError
from megaplug.export.gguf.architectures.deci import SIZES
from megaplug.models.structure import find_blocks, find_branches

SHARE_WITHOUT_GATES = 0.2
_LAYER_NUMBERS = ("mlp_only_layers", "moe_layers")
_LEADING_LAYERS = ("num_dense_layers", "first_k_dense_replace")
# Keys that give a layer its kind by a rule about its number, with the value that has no effect.
_BY_NUMBER = {"decoder_sparse_step": 1, "moe_layer_interval": 1, "moe_layer_freq": 1}
_BY_NUMBER |= {"moe_layer_start_index": 0, "scale_attn_by_inverse_layer_idx": False}


def share_to_remove(options: ExportConfig, budget: float | None) -> float:
    """`budget` is the model's, or None if it has no gates."""
    return options.prune_share or (SHARE_WITHOUT_GATES if budget is None else 1 - budget)


def layers_to_remove(options: ExportConfig, config: Any, budget: float | None) -> int:
    share = share_to_remove(options, budget)
    return int(options.prune_layers or round(config.num_hidden_layers * share))


def least_used(model: CausalLM, means: Mapping[str, float], count: int) -> list[int]:
    """The layers with the lowest mean gate, a skipped token counting as zero, weighted by FLOPs."""
    rows = [(branch.flops, means[branch.name]) for branch in find_branches(model)]
    costs, gates = torch.tensor(rows, dtype=torch.float64).view(-1, 2, 2).unbind(-1)
    return sorted(((gates * costs).sum(1) / costs.sum(1)).argsort(stable=True)[:count].tolist())


def unsupported_reason(config: Any) -> str | None:
    """Why this model's layers cannot be given new numbers, or None if they can."""
    if getattr(config, SIZES, None):
        return "it has been pruned already, so prune the model that it was made from"
    for key, neutral in _BY_NUMBER.items():
        if getattr(config, key, neutral) != neutral:
            return f"its {key} ties each layer to its number"
    return None


def remove_layers(model: CausalLM, layers: Collection[int]) -> None:
    """Removes these layers, which is as if their branches gave zero, and renumbers the rest."""
    config, (decoder, blocks) = model.config, find_blocks(model)
    if reason := unsupported_reason(config):
        raise ExportError(f"{type(model).__name__} cannot be pruned: {reason}.")
    kept = [layer for layer in range(len(blocks)) if layer not in layers]
    for key, value in list(vars(config).items()):
        if key in _LAYER_NUMBERS and value is not None:
            setattr(config, key, [kept.index(layer) for layer in value if layer in kept])
        elif key in _LEADING_LAYERS and value is not None:
            setattr(config, key, sum(layer < value for layer in kept))
        elif "layer" in key and isinstance(value, list | tuple) and len(value) == len(blocks):
            setattr(config, key, [value[layer] for layer in kept])
    config.num_hidden_layers = len(kept)

    name = next(name for name, child in decoder.named_children() if child is blocks)
    setattr(decoder, name, nn.ModuleList(blocks[layer] for layer in kept))
    for number, layer in enumerate(kept):
        for module in blocks[layer].modules():
            if hasattr(module, "layer_idx"):
                vars(module)["layer_idx"] = number
