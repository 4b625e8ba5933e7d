"""Writes a sharded model's weights as transformers does, without gathering them all at once."""

import itertools
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from megaplug.base import distributed
from megaplug.base.causal_lm import CausalLM
from megaplug.models.io.generation_config import writing_generation_config
from megaplug.models.io.towers import Tower, tower_of
from megaplug.models.nf4 import CODES
from megaplug.models.shards import gathered

Parts = Iterator[dict[str, Tensor]]

PART_BYTES = 2 * 2**30
_LAYER = re.compile(r"\.\d+\.")


def gather_state(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Gathers the tensors onto the CPU of rank 0. All ranks must call it; the others get none."""
    weights = {}
    for name, tensor in state.items():
        whole = gathered(tensor)
        if distributed.rank() == 0:
            weights[name] = whole.cpu().contiguous()
    return weights


def gather_parts(state: Mapping[str, Tensor]) -> Parts:
    """Gathers the state in parts of whole blocks, whose tensors transformers may join to save."""
    part: dict[str, Tensor] = {}
    is_large = distributed.world_size() > 1 or any(name.endswith(CODES) for name in state)
    for _, names in itertools.groupby(state, lambda name: _LAYER.findall(name)[:1]):
        block = {name: state[name] for name in names}
        size = sum(
            t.numel() * t.element_size() * (4 if n.endswith(CODES) else 1)
            for n, t in (part | block).items()
        )
        if part and size > PART_BYTES and is_large:
            yield gather_state(part)
            part = {}
        part |= block
    yield gather_state(part)


def save_parts(model: CausalLM, parts: Parts, folder: Path) -> None:
    """Writes the configs and the weights: one part as `model.safetensors`, more with an index."""
    with writing_generation_config(model, folder), _published_names(model):
        _save_parts(model, parts, folder)


@contextmanager
def _published_names(model: CausalLM) -> Iterator[None]:
    """transformers saves tensors in the form in which it loaded them, so fused experts stay fused.

    Without its record of that, it uses the form that the architecture is published in.
    """
    loaded_as = getattr(model, "_weight_conversions", None)
    built_in = any(kind.__module__.startswith("transformers.models.") for kind in type(model).mro())
    if built_in and getattr(model, "hf_quantizer", None) is None:
        model._weight_conversions = None
    try:
        yield
    finally:
        model._weight_conversions = loaded_as


def _save_with_tower(
    model: CausalLM, part: dict[str, Tensor], tower: Tower, folder: Path, is_first: bool
) -> None:
    """Saves a part of a language model as one of the image-text model that it came from."""
    from transformers.core_model_loading import revert_weight_conversion

    stored = {tower.stored_name(k): t for k, t in revert_weight_conversion(model, part).items()}
    stored |= tower.tensors if is_first else {}
    model.save_pretrained(folder, state_dict=stored, save_original_format=False)
    tower.write_around(model.config, folder)


def _save_parts(model: CausalLM, parts: Parts, folder: Path) -> None:
    saves, tower = [], tower_of(model)
    for number, part in enumerate(parts):
        saves.append(folder / f"part-{number}")
        try:
            if tower is None:
                model.save_pretrained(saves[-1], state_dict=part)
            else:
                _save_with_tower(model, part, tower, saves[-1], is_first=number == 0)
        except SafetensorError as error:  # as when the disk is full
            raise OSError(f"cannot write the weights: {error}") from error
        part.clear()
    for file in saves[0].iterdir():
        if len(saves) == 1 or ".safetensors" not in file.name:
            file.rename(folder / file.name)

    files = [file for save in saves for file in sorted(save.glob("*.safetensors"))]
    weight_map: dict[str, str] = {}
    size = 0
    for number, file in enumerate(files, start=1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors"
        with safe_open(file, "pt") as tensors:
            weight_map |= dict.fromkeys(tensors.keys(), name)
        size += file.rename(folder / name).stat().st_size
    if files:
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
    for save in saves:
        shutil.rmtree(save)
