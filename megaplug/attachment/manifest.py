"""Describes a model for its `megaplug.json`, and has `save_pretrained` write that too."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from megaplug.base.causal_lm import CausalLM
from megaplug.config.model_name import model_name
from megaplug.errors import ModelError
from megaplug.gateskip.gates import ATTRIBUTE, Gates, gates_of
from megaplug.models.experts.routers import ADDED_BIAS, find_routers, has_added_biases
from megaplug.models.gated.modeling_gated import save_plain, write_gates
from megaplug.models.io import origin
from megaplug.models.io.lineage import Lineage
from megaplug.models.io.remote_code import code_files
from megaplug.models.lora import base_of
from megaplug.models.structure import find_blocks, find_branches

# A folder has the lowest version whose readers would not run another model than it holds:
#   1  the plain model, perhaps with scalar gates beside it
#   2  selection biases that the model's own class lacks
#   3  gates of other kinds
#   4  gates, with a config.json that no other loader takes for the plain model's
#   5  gates with stand-ins
FORMAT_VERSION = 5


def manifest_for(model: CausalLM, folder: Path, lineage: Lineage | None = None) -> dict[str, Any]:
    """`lineage` defaults to the model's own."""
    source, gates = origin.origin_of(model), gates_of(model)
    lineage = lineage or (source.lineage if source else Lineage.after(model.name_or_path))
    gateless = 2 if has_added_biases(model) else 1
    return {
        "format_version": gateless if gates is None else 5 if gates.stand_ins else 4,
        "name": lineage.name or model_name(str(folder)) or model.config.model_type,
        "base_model": lineage.base_model,
        "gateskip": gates and _describe(model, gates),
    }


def _describe(model: CausalLM, gates: Gates) -> dict[str, Any]:
    """`modules` and `routers` spare the folder's own code from finding the model's parts."""
    options, source = dataclasses.asdict(gates.config), origin.origin_of(model)
    if source is not None and options == source.loaded_options:
        options = {"kind": gates.config.kind} | source.gate_options
    names = {module: name for name, module in find_blocks(model)[1].named_modules()}
    return {
        "budget": gates.budget,
        "branches": gates.names,
        "config": options,
        "thresholds": gates.thresholds,
        "modules": [[names[branch.norm], names[branch.last]] for branch in find_branches(model)],
        "routers": {
            names[router.module]: {**vars(router.rule), "bias": bias.tolist()}
            for router in (find_routers(model) if has_added_biases(model) else ())
            if (bias := getattr(router.module, ADDED_BIAS, None)) is not None
        },
    }


def refuse_frozen_gates(model: CausalLM) -> None:
    if hasattr(model, "frozen_gates"):
        raise ModelError(
            "This model has the frozen gates of its folder's modeling_gated.py, which megaplug "
            "can neither train nor save. Open the folder with megaplug.load."
        )


def save_gates_too(model: nn.Module) -> None:
    """Has the `save_pretrained` of a model, and of any peft wrapper, write a gated folder."""
    base = base_of(model)
    for owner in model.modules() if gates_of(base) is not None else ():
        if owner is base or (hasattr(type(owner), "get_base_model") and base_of(owner) is base):
            vars(owner)["save_pretrained"] = _SavePretrained(owner)


@contextmanager
def saving_plainly(model: CausalLM) -> Iterator[None]:
    """Gives the model its class's `save_pretrained` back."""
    ours = vars(model).pop("save_pretrained", None)
    try:
        yield
    finally:
        if ours is not None:
            vars(model)["save_pretrained"] = ours


@dataclasses.dataclass
class _SavePretrained:
    """The gates stay among the weights too, since the `Trainer` resumes from those.

    It is a class, and no closure, so that a copy of the model saves itself.
    """

    owner: nn.Module

    def __call__(self, save_directory: Any, *args: Any, **options: Any) -> None:
        model, folder = base_of(self.owner), Path(save_directory)
        if (gates := gates_of(model)) is None:
            own: Any = type(self.owner)
            own.save_pretrained(self.owner, save_directory, *args, **options)
            return
        # Under FSDP the caller has gathered the state, and saving empties it.
        given = options.get("state_dict") or {}
        state = {name.partition(f"{ATTRIBUTE}.")[2]: tensor for name, tensor in given.items()}
        tensors = {name: state.get(name, own) for name, own in gates.state_dict().items()}
        if save_plain(self.owner, save_directory, *args, **options):
            source = origin.origin_of(model)
            files = source.code | source.training_data if source else code_files(model.config)
            origin.write_files(files, folder)
            write_gates(folder, model.config, manifest_for(model, folder), tensors)
