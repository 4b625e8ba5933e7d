"""Adds peft's LoRA adapters to a model, and merges them into the weights while it is saved.

peft's own merge needs the whole model on one rank. `Merger` takes the state dict a part at a time.
"""

import copy
import re
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers.pytorch_utils import Conv1D

from megaplug.base.causal_lm import CausalLM
from megaplug.config import LoraConfig
from megaplug.errors import ConfigError, UnsupportedModelError, import_extra
from megaplug.models.experts.routers import modules_beside_routers
from megaplug.models.io.location import MERGED
from megaplug.models.io.towers import Tower, tower_of
from megaplug.models.nf4 import Nf4Linear
from megaplug.models.token_rows import FROZEN, ROWS, token_rows_of

_BASE = ".base_layer."
_PEFT_ROWS = "token_adapter.trainable_tokens_delta"  # they are the rows, not a difference
_FACTOR = re.compile(r"(?P<layer>.*\.lora_[AB])\.(?P<adapter>[^.]+)\.weight")


def base_of(model: nn.Module) -> CausalLM:
    """The transformers model inside the wrappers of DDP, torch.compile and peft, adapters kept."""
    inner: Any = model
    while isinstance(inner, DistributedDataParallel) or hasattr(inner, "_orig_mod"):
        inner = inner.module if isinstance(inner, DistributedDataParallel) else inner._orig_mod
    peft = sys.modules.get("peft")
    base: CausalLM = inner.get_base_model() if peft and isinstance(inner, peft.PeftModel) else inner
    return base


def has_adapters(model: CausalLM) -> bool:
    return bool(getattr(model, "peft_config", None))


def add_adapters(model: CausalLM, config: LoraConfig) -> None:
    """Freezes the model, and adapts those of its blocks' linear layers that were not frozen.

    The adapters get their values on the CPU, even if the model has none yet.
    """
    peft = import_extra("peft", "lora", "lora.enabled")
    layers = _chosen_layers(model, config.target_modules)
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.rank,
        lora_alpha=config.alpha,
        lora_dropout=config.dropout,
        # As a pattern: peft rewrites a list of names, for experts, into one of stacked weights.
        target_modules="|".join(map(re.escape, layers)),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        base_model_name_or_path=model.name_or_path,
    )
    training = model.training
    with torch.random.fork_rng(devices=[]):  # peft draws fewer numbers on the meta device
        peft.inject_adapter_in_model(settings, model)
    for name in layers:
        layer: Any = model.get_submodule(name)
        layer.lora_A.to_empty(device="cpu").float()
        layer.lora_B.to_empty(device="cpu").float()
        layer.reset_lora_parameters("default", True)
    model.train(training)


def _chosen_layers(model: CausalLM, endings: list[str]) -> dict[str, nn.Module]:
    inside = modules_beside_routers(model)
    layers = {
        name: module
        for name, module in model.named_modules()
        if module in inside and isinstance(module, nn.Linear | Conv1D)
        if not name.endswith(".router")  # Llama 4's is a linear layer that returns a pair
    }
    for ending in endings:
        if not any(f".{name}".endswith(f".{ending}") for name in layers):
            known = dict.fromkeys(name.rpartition(".")[2] for name in layers)
            raise ConfigError(
                f"lora.target_modules cannot have {ending!r}. Allowed: endings of the names of the "
                f"blocks' linear layers, such as {', '.join(known)}."
            )
    dotted = tuple(f".{ending}" for ending in endings) or ""
    chosen = {
        name: layer
        for name, layer in layers.items()
        if f".{name}".endswith(dotted) and any(p.requires_grad for p in layer.parameters())
    }
    if not chosen:
        raise ConfigError("model.freeze leaves no layer for LoRA. Allowed: narrower patterns.")
    return chosen


@dataclass
class Merger:
    """Turns the parts of a state dict into those of the model without adapters.

    A layer's weight and its factors must come in the same part. It keeps the factors.
    """

    layers: dict[str, Any]
    token_ids: dict[str, Tensor]  # by layer, those of the rows that were trained
    tower: Tower | None = None  # the adapter is saved as one of the whole image-text model
    factors: dict[str, Tensor] = field(default_factory=dict)  # and those rows, by peft's names

    @classmethod
    def of(cls, model: CausalLM) -> "Merger":
        layers = {name: m for name, m in model.named_modules() if hasattr(m, "base_layer")}
        uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
        for name, layer in layers.items() if has_adapters(model) else ():
            plain = isinstance(layer.base_layer, nn.Linear | Conv1D) and hasattr(layer, "lora_A")
            if plain and isinstance(layer.base_layer, Nf4Linear):  # which only our trainer makes
                continue
            if not (plain and layer.base_layer.weight.is_floating_point()):
                raise _unmergeable(name)
            if getattr(layer, "lora_variant", None) or any(layer.lora_bias.values()):
                raise _unmergeable(name)
            if uses[id(layer.base_layer.weight)] > 1:
                raise _unmergeable(name)
        if others := [name for name in model.state_dict() if ".original_module." in name]:
            raise _unmergeable(others[0])
        token_ids = {name: rows.ids.cpu() for name, rows in token_rows_of(model).items()}
        return cls(layers if has_adapters(model) else {}, token_ids, tower_of(model))

    def __call__(self, part: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self.layers:
            return part
        factors = {name: part.pop(name) for name in list(part) if _FACTOR.fullmatch(name)}
        self.factors |= factors
        for name, layer in self.layers.items():
            if (weight := part.get(key := f"{name}{_BASE}weight")) is None:
                continue
            total = weight.float()
            in_effect = () if layer.disable_adapters else layer.active_adapters
            for adapter in (set(in_effect) & set(layer.lora_A)) - set(layer.merged_adapters):
                down, up = (factors[f"{name}.lora_{one}.{adapter}.weight"] for one in "AB")
                change = up.float() @ down.float() * layer.scaling[adapter]
                total = total + (change.T if layer.fan_in_fan_out else change)
            part[key] = total.to(weight.dtype)
        for name, ids in self.token_ids.items():
            if (weight := part.pop(name + FROZEN, None)) is not None:
                rows = self.factors[f"{name}.{_PEFT_ROWS}"] = part.pop(name + ROWS)
                part[f"{name}.weight"] = weight.index_copy(0, ids, rows.to(weight.dtype))
        merged = {name.replace(_BASE, "."): tensor for name, tensor in part.items()}
        part.clear()  # its maker may still hold it
        return merged

    def save_adapter(self, configs: Mapping[str, Any], folder: Path) -> None:
        """Writes the adapter as peft would, if there is just one and it trains no biases."""
        config, *others = configs.values()
        if not others and config.bias == "none":
            config, whole = copy.copy(config), self.tower.adapted_name if self.tower else str
            if self.tower:  # by whole names, since the tower has layers with the same endings
                config.target_modules = "|".join(re.escape(whole(name)) for name in self.layers)
                config.layers_to_transform = config.layers_pattern = None
            if self.token_ids:
                rows = {whole(name): ids.tolist() for name, ids in self.token_ids.items()}
                config.trainable_token_indices = rows
            config.save_pretrained(folder)
            named = {
                "base_model.model." + whole(_FACTOR.sub(r"\g<layer>.weight", name)): factor
                for name, factor in self.factors.items()
            }
            save_file(named, folder / "adapter_model.safetensors", {"format": "pt", MERGED: "true"})


def _unmergeable(name: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{name} is not plain LoRA on an untied linear layer, so it cannot be merged while "
        "saving. Save the model that peft's merge_and_unload() returns."
    )
