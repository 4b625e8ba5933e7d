"""Prunes within layers: MLP neurons, groups of heads that share their keys, or a whole attention.

What is kept moves to the front of its matrices, and the rest becomes zeros. A removed neuron or
head has zeros on both sides, so it gets no gradient, and healing needs no masks.
"""

import functools
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from megaplug.base.atomic import atomic_write
from megaplug.base.causal_lm import CausalLM
from megaplug.config import ExportConfig
from megaplug.errors import ConfigError, ExportError
from megaplug.export.gguf.architectures.deci import SIZES, Deci
from megaplug.export.weights import Edit
from megaplug.models.structure import Branch, find_branches

BLOCK, K_BLOCK = 32, 256  # the weights in a block of llama.cpp's types, which no cut may split


@dataclass(frozen=True)
class Units:
    """What one branch can lose: its neurons, or its groups of heads."""

    branch: Branch
    count: int
    step: int  # so many go at a time
    fewest: int

    @property
    def last(self) -> Any:
        """The linear layer that reads them."""
        return self.branch.body.get_submodule("o_proj" if self.branch.attends else "down_proj")

    @property
    def channels(self) -> int:
        """Each one's inputs to the last layer."""
        return int(self.last.in_features // self.count)

    @functools.cached_property
    def weights(self) -> int:
        """The whole branch's."""
        return sum(weight.numel() for weight in self.branch.body.parameters() if weight.ndim == 2)

    @property
    def choices(self) -> list[int]:
        """How many may be left, from all of them down."""
        below = range((self.count - 1) // self.step * self.step, -1, -self.step)
        return [self.count, *(count for count in below if count >= self.fewest)]


def applies(options: ExportConfig, config: Any) -> bool:
    """Whether the export can be pruned within layers. Only llama.cpp's deci gains by that."""
    is_native = options.format == "gguf" and options.architecture != "k2-horizon"
    if options.prune_layers or not is_native or config.model_type not in Deci.model_types:
        return False
    try:
        Deci(config)
    except ExportError:
        return False
    return True


def units_of(model: CausalLM) -> list[Units]:
    """llama.cpp takes the size of a head from the first layer, runs no layer without an MLP, and
    drops an attention's last bias with its last head."""
    config, found = model.config, []
    sides = config.hidden_size, config.intermediate_size
    block = BLOCK if any(side % K_BLOCK for side in sides) or sides[1] < 8 * K_BLOCK else K_BLOCK
    for at, branch in enumerate(find_branches(model)):
        if not branch.attends:
            found.append(Units(branch, config.intermediate_size, block, 1))
            continue
        groups, queries = config.num_key_value_heads, branch.body.get_parameter("q_proj.weight")
        step = block // math.gcd(block, len(queries) // groups)
        found.append(
            Units(branch, groups, step, int(at == 0 or getattr(config, "attention_bias", False)))
        )
    return found


def removed_share(units: Sequence[Units], counts: Sequence[int]) -> float:
    """Of the blocks' weights, if so many units are left in each branch."""
    left = sum(one.weights * count / one.count for one, count in zip(units, counts, strict=True))
    return 1 - left / sum(one.weights for one in units)


def check_share(model: CausalLM, share: float) -> None:
    units = units_of(model)
    if share > (most := removed_share(units, [one.choices[-1] for one in units])):
        raise ConfigError(
            f"export.prune_share cannot be {share:g}. Allowed: at most {most:.2f}, for this model."
        )


@torch.no_grad()
def keep_adapters_narrow(model: CausalLM) -> None:
    """A new LoRA adapter reads all of its layer's inputs, and would bring pruned ones back."""
    if not (sizes := getattr(model.config, SIZES, None)):
        return
    counts = itertools.chain(*zip(sizes["key_value_heads"], sizes["mlp_widths"], strict=True))
    for units, count in zip(units_of(model), counts, strict=False):
        for factor in getattr(units.last, "lora_A", {}).values():
            factor.weight[:, count * units.channels :] = 0


@dataclass(frozen=True)
class Narrowing:
    """A file that has each pruned branch's kept units, and its refitted last matrix."""

    path: Path

    def write(self, counts: Sequence[int], cuts: Mapping[str, tuple[Tensor, Tensor]]) -> None:
        tensors = {f"{name}.kept": kept for name, (kept, _) in cuts.items()}
        tensors |= {f"{name}.last": last.contiguous() for name, (_, last) in cuts.items()}
        with atomic_write(self.path) as temporary:
            save_file(tensors, temporary, {"counts": json.dumps(list(counts))})

    @functools.cached_property
    def counts(self) -> list[int]:
        """By branch, the units that are left."""
        with safe_open(self.path, "pt") as file:
            return list(json.loads(file.metadata()["counts"]))

    def record_in(self, config: Any) -> None:
        sizes = {"key_value_heads": self.counts[::2], "mlp_widths": self.counts[1::2]}
        setattr(config, SIZES, sizes)

    def edits(self, model: CausalLM, folds: Mapping[str, Edit]) -> dict[str, Edit]:
        """By parameter name, and together with `folds`, which the last matrices have in them."""
        names, edits = {weight: name for name, weight in model.named_parameters()}, dict(folds)
        for units, count in zip(units_of(model), self.counts, strict=True):
            for weight in units.branch.body.parameters() if count < units.count else ():
                name = names[weight]
                if weight is units.last.weight:
                    edits[name] = functools.partial(self._refitted, units.branch.name)
                elif weight is not units.last.bias:
                    edits[name] = functools.partial(self._rows, units.branch.name, units.count)
        return edits

    def _read(self, key: str) -> Tensor:
        with safe_open(self.path, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor

    def _refitted(self, branch: str, weight: Tensor) -> Tensor:
        last = self._read(f"{branch}.last")
        weight.zero_()[:, : last.shape[1]] = last
        return weight

    def _rows(self, branch: str, count: int, weight: Tensor) -> Tensor:
        kept = weight.unflatten(0, (count, -1))[self._read(f"{branch}.kept")].flatten(0, 1)
        weight.zero_()[: len(kept)] = kept
        return weight
