"""Reads a checkpoint's tensors one at a time, so that a model larger than memory can be used.

Checkpoints name the same tensor in many ways, so names are first brought to those of a K2-Horizon
model in memory. Experts may be stored one by one, stacked, or with gate and up fused.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megaplug.errors import ModelError
from megaplug.models.io.adapters import adapter_file
from megaplug.models.io.checkpoint import open_checkpoint
from megaplug.models.io.files import HubError, optional_file
from megaplug.models.io.location import ADAPTER_CONFIG, CONFIG, locate
from megaplug.models.io.names import respelled
from megaplug.models.io.tensor_files import Tensors, abridged, new_reader, weight_files

Shapes = Mapping[str, Sequence[int]]

# By a tensor of its first block, the name that a decoder has in its model.
_DECODERS = {"layers.0.input_layernorm.weight": "model.", "h.0.ln_1.weight": "transformer."}
_SAMPLES = 64


class WeightFiles:
    def __init__(self, label: str, tensors: Tensors, rename: Callable[[str], str] = str) -> None:
        self.label, self.mappable = label, all(stored.mappable for stored in tensors.values())
        names = canonical_names([rename(key) for key in tensors])
        self._entries = dict(zip(names, tensors.values(), strict=True))
        if len(self._entries) < len(tensors):
            raise ModelError(f"{label} holds some tensors twice.")

    @classmethod
    def at(cls, path: str, config: Any) -> "WeightFiles":
        """The plain language model's weights, in a folder or on the hub. Only headers are read."""
        return cls(path, open_checkpoint(path, config).tensors)

    @property
    def names(self) -> Collection[str]:
        return self._entries.keys()

    def rename(self, old: str, new: str) -> None:
        self._entries[new] = self._entries.pop(old)

    def require(self, shapes: Shapes, ignorable: Callable[[str], bool]) -> None:
        """Refuses a checkpoint that lacks one of `shapes`, or has more that is not `ignorable`."""
        wanted = {
            stored: size
            for name, shape in shapes.items()
            for stored, size in self._pieces(name, shape).items()
        }
        found = {name: entry.shape for name, entry in self._entries.items()}
        refuse_mismatches(
            self.label,
            missing=[name for name in wanted if name not in found],
            left_over=[name for name in found if name not in wanted and not ignorable(name)],
            misshapen=[
                f"{name} is {found[name]}, not {shape}"
                for name, shape in wanted.items()
                if found.get(name, shape) != shape
            ],
        )

    def read(
        self, name: str, shape: Sequence[int] | None = None, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """A new tensor. A stack of experts needs its `shape`."""
        shape = self._entries[name].shape if shape is None else shape
        if halves := self._halves(name, shape):
            return torch.cat([self.read(*half, dtype) for half in halves.items()], dim=1)
        pieces = [self._entries[stored] for stored in self._pieces(name, shape)]
        whole = torch.empty(tuple(shape), dtype=dtype)
        slots = list(whole) if len(pieces[0].shape) < whole.ndim else [whole]
        reader = new_reader()
        for piece, slot in zip(pieces, slots, strict=True):
            stored = piece.read(reader)
            if not stored.is_floating_point():
                raise ModelError(f"{name} is {stored.dtype} in {self.label}.")
            if stored.shape != slot.shape:  # fused: gate's rows, then up's
                stored = stored.chunk(2, dim=1)[".up_proj." in name]
            slot.copy_(stored)
        return whole

    def _halves(self, name: str, shape: Sequence[int]) -> dict[str, tuple[int, ...]]:
        """The gate and up tensors of experts that the model holds fused and the files do not."""
        if ".gate_up_proj." not in name or len(shape) != 3 or name in self._entries:
            return {}
        half = shape[0], shape[1] // 2, shape[2]
        return {name.replace("gate_up_proj", part): half for part in ("gate_proj", "up_proj")}

    def _pieces(self, name: str, shape: Sequence[int]) -> dict[str, tuple[int, ...]]:
        """The stored tensors that make up one of the model's, with the shapes they must have."""
        if len(shape) != 3 or name in self._entries:
            return {name: tuple(shape)}
        if halves := self._halves(name, shape):
            return {k: v for half in halves.items() for k, v in self._pieces(*half).items()}
        experts, outputs, inputs = shape
        if (fused := re.sub(r"\.(gate|up)_proj\.", ".gate_up_proj.", name)) in self._entries:
            return {fused: (experts, 2 * outputs, inputs)}
        return {
            name.replace("experts.", f"experts.{n}."): (outputs, inputs) for n in range(experts)
        }


def refuse_mismatches(
    label: str,
    missing: Sequence[str] = (),
    left_over: Sequence[str] = (),
    misshapen: Sequence[str] = (),
) -> None:
    """Raises one error that lists a checkpoint's mismatches, if it has any."""
    mismatches = {"Missing": missing, "Left over": left_over, "Of another shape": misshapen}
    if listed := [f"{kind}: {abridged(names)}." for kind, names in mismatches.items() if names]:
        raise ModelError(f"{label} does not match its config. {' '.join(listed)}")


def fingerprint(path: str) -> str:
    """A hash of a model's config and of samples of its weights: all of them would take minutes."""
    hasher = hashlib.sha256()
    try:
        location = locate(path)
        configs = [optional_file(adapter, ADAPTER_CONFIG) for adapter in location.adapters]
        for config in filter(None, [optional_file(location.base, CONFIG), *configs]):
            content = json.loads(Path(config).read_bytes())
            hasher.update(json.dumps(content, sort_keys=True).encode())
        for name in [*weight_files(location.base), *map(adapter_file, location.adapters)]:
            with open(name, "rb") as file:
                size = file.seek(0, os.SEEK_END)
                for sample in range(_SAMPLES):
                    file.seek(size * sample // _SAMPLES)
                    hasher.update(file.read(4096))
    except HubError:  # the hub may be back when the weights load, and this digest would be wrong
        raise
    except (ModelError, OSError, ValueError):  # loading will say what is wrong
        pass
    return hasher.hexdigest()


def canonical_names(keys: list[str]) -> list[str]:
    """Strips the prefixes of wrappers and parent models, and puts the decoder under `model.`.

    GPT-2's goes under `transformer.`, as in memory. It is published without any prefix.
    """
    keys = list(map(respelled, keys))
    found = (
        (key.removesuffix(first), home)
        for first, home in _DECODERS.items()
        for key in keys
        if key.endswith(first)
    )
    decoder, home = next(found, ("model.", "model."))
    outer = decoder.removesuffix(home)
    return [
        home + key.removeprefix(decoder)
        if key.startswith(decoder) and not key.endswith(("lm_head.weight", "lm_head.bias"))
        else key.removeprefix(outer)
        for key in keys
    ]
