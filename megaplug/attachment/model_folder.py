"""`model/`: a Hugging Face folder, with the gates in files of their own beside the weights."""

import dataclasses
import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast

from megaplug.attachment import trainer_checkpoint
from megaplug.attachment.manifest import (
    FORMAT_VERSION,
    manifest_for,
    refuse_frozen_gates,
    save_gates_too,
    saving_plainly,
)
from megaplug.base import distributed
from megaplug.base.atomic import atomic_write, fsync
from megaplug.base.causal_lm import CausalLM
from megaplug.config import GateSkipConfig, ModelArguments
from megaplug.config.model_name import MANIFEST
from megaplug.data import splits
from megaplug.data.stops import stop_ids
from megaplug.errors import ConfigError, ModelError, refuse_newer_format
from megaplug.gateskip.budgets import nearest_budget
from megaplug.gateskip.gates import ATTRIBUTE, Gates, gates_of, install_gates
from megaplug.models.experts.routers import ADDED_BIAS, add_selection_biases, find_routers
from megaplug.models.gated.modeling_gated import GATE_WEIGHTS, MODEL_TYPE, mark_gated, write_gates
from megaplug.models.io import origin
from megaplug.models.io.files import HubError, optional_file
from megaplug.models.io.gate_record import TRAINER_STATE, trainer_record
from megaplug.models.io.generation_config import set_stop_tokens
from megaplug.models.io.lineage import Lineage, recorded_base
from megaplug.models.io.loading import load_config, load_weights
from megaplug.models.io.location import CONFIG, locate, read_json
from megaplug.models.io.origin import Origin
from megaplug.models.io.portable_config import make_config_portable
from megaplug.models.io.portable_tokenizer import make_tokenizer_portable, save_tokenizer
from megaplug.models.io.remote_code import code_files
from megaplug.models.io.saving import Parts, gather_parts, gather_state, save_parts
from megaplug.models.lora import Merger, base_of, has_adapters
from megaplug.models.nf4 import with_originals
from megaplug.models.rounding import DTYPES, round_weights, unrounded_names
from megaplug.models.structure import find_blocks, find_branches, unique_state
from megaplug.models.technique import TrainingOnly

log = logging.getLogger(__name__)

SETTLED = "settled.safetensors"
ADAPTER = "adapter"
_SETTLED_KEY = "settled_sha256"
_THRESHOLD = f"{ATTRIBUTE}.threshold"  # it moves with the budget, which is no training


@dataclasses.dataclass(frozen=True)
class Constants:
    """What takes the place of a model's gates in an export, by branch."""

    outputs: Mapping[str, float]
    inputs: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)  # (hidden,), if settled


@dataclasses.dataclass(frozen=True)
class SavedGates:
    folder: str  # or a hub id
    branches: list[str] | None
    config: GateSkipConfig  # its schedule starts and ends at the saved budget
    thresholds: dict[float, Any]  # by budget
    settled_sha256: str | None  # of the file with the constants to fold in place of the means
    tensors: dict[str, Tensor] | None  # where they have no file of their own


def load(
    folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    trust_remote_code: bool = False,
    budget: float | None = None,
) -> Any:
    """The transformers model in a folder, on the CPU, with its gates on.

    `budget` defaults to the saved one.
    `dtype` defaults to that of the saved weights. The gates stay fp32 whatever it is.
    """
    path = os.fspath(folder)
    arguments = ModelArguments(model_name_or_path=path, trust_remote_code=trust_remote_code)
    config = load_config(arguments)
    require_budgets(arguments, [] if budget is None else [budget], "budget")
    model = load_weights(arguments, config, dtype or "auto", attention=None)
    restore_gates(model, arguments)
    _remember_origin(model, path)
    if budget is not None and (gates := gates_of(model)) is not None:
        gates.set_budget(budget)
        gates.config.budget_start = gates.config.budget_end = gates.budget
    return model


def save(model: nn.Module, folder: str | os.PathLike[str], *, tokenizer: Any = None) -> None:
    """Writes a model and its gates to a new folder. Every rank must call it, and rank 0 writes.

    LoRA adapters are merged into the weights that are written, and also kept in `adapter/`.
    A model from `load` brings its folder's tokenizer, unless another is given. It also brings its
    adapter and its settled constants, unless what they were made for has changed.
    """
    if getattr(base := base_of(model), "is_quantized", False) and has_adapters(base):
        if distributed.rank() == 0:
            _save_on_its_base(base, folder, tokenizer)
        return
    source = origin.origin_of(base)
    save_with(base, folder, tokenizer, source.training_data if source else {})


def _save_on_its_base(model: Any, folder: str | os.PathLike[str], tokenizer: Any) -> None:
    """Quantized weights cannot take an adapter, so it is merged into those in the model's files."""
    import peft

    name, config = next(iter(model.peft_config.items()))  # TRL adds a copy for DPO's reference
    factors = peft.get_peft_model_state_dict(model, None, name, save_embedding_layers=False)
    with tempfile.TemporaryDirectory() as adapter:
        config.save_pretrained(adapter)
        named = {f"base_model.model.{name}": t.cpu().contiguous() for name, t in factors.items()}
        save_file(named, Path(adapter, "adapter_model.safetensors"), {"format": "pt"})
        if (gates := gates_of(model)) is not None:
            tensors = {name: part.cpu() for name, part in gates.state_dict().items()}
            write_gates(Path(adapter), model.config, manifest_for(model, Path(folder)), tensors)
        merged = load(adapter, dtype=model.dtype, trust_remote_code=bool(model.is_remote_code()))
        state = {n: t for n, t in unique_state(merged).items() if not n.startswith(f"{ATTRIBUTE}.")}
        of_gates = {} if gates is None else tensors
        path, lineage = Path(folder).absolute(), Lineage.after(model.name_or_path)
        _write(
            merged, iter([state]), Merger.of(merged), of_gates, path, tokenizer, {}, lineage, None
        )


def save_derived(
    model: CausalLM, folder: Path, tokenizer: Any, source: ModelArguments, save_dtype: str | None
) -> None:
    """Saves a model that was made from the one in `source`, and so has seen the same text.

    The model itself is rounded too, so that it scores as the folder would. Without a `save_dtype`,
    each tensor keeps its own.
    """
    path, dtype = str(source.model_name_or_path), None
    if save_dtype is not None:
        dtype = DTYPES.get(save_dtype) or load_config(source).dtype or torch.float32
        round_weights(model, dtype)
    lineage = Lineage.after(path, source.model_id)
    save_with(model, folder, tokenizer, training_data_of(path), lineage, dtype)


def base_model_of(path: str | os.PathLike[str]) -> str | None:
    """The hub id of the model that the one at `path` was trained from, if that is known."""
    path = os.fspath(path)
    if not os.path.isdir(path) and (manifest := _manifest_of(path)):
        path = os.path.dirname(manifest)
    return recorded_base(path)


def training_data_of(path: str) -> origin.Files:
    """The record of what the model there was trained on, if megaplug has saved one."""
    path = _home_of(path)
    return origin.read_files(path, [splits.FILE]) if _manifest_of(path) else {}


def save_with(
    model: CausalLM,
    folder: str | os.PathLike[str],
    tokenizer: Any,
    files: origin.Files,
    lineage: Lineage | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    """`save`, with further files that appear together with the model.

    `lineage` and `dtype` default to the model's own.
    """
    model = base_of(model)
    refuse_frozen_gates(model)
    merger = Merger.of(model)
    spare = tuple(f"{name}." for name, m in model.named_modules() if isinstance(m, TrainingOnly))
    state = {name: t for name, t in unique_state(model).items() if not name.startswith(spare)}
    prefix = f"{ATTRIBUTE}."
    of_gates = {
        name.removeprefix(prefix): state.pop(name)
        for name in list(state)
        if name.startswith(prefix)
    }
    gate_weights, parts = gather_state(of_gates), gather_parts(state)
    try:
        if distributed.rank() == 0:
            path = Path(folder).absolute()
            _write(model, parts, merger, gate_weights, path, tokenizer, files, lineage, dtype)
    finally:
        for _ in parts if distributed.world_size() > 1 else ():
            pass  # the other ranks gather each one, whatever has become of the writing


def _write(
    model: CausalLM,
    parts: Parts,
    merger: Merger,
    gate_weights: dict[str, Tensor],
    folder: Path,
    tokenizer: Any,
    files: origin.Files,
    lineage: Lineage | None,
    dtype: torch.dtype | None,
) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise ModelError(f"{folder} exists already. Save to a new or empty folder.")
    manifest = manifest_for(model, folder, lineage)
    source = origin.origin_of(model)
    digests: dict[str, bytes | None] = {}  # by each tensor that is saved

    unrounded = unrounded_names(model) if dtype else set()

    def rounded(part: dict[str, Tensor]) -> dict[str, Tensor]:
        for name in part.keys() - unrounded if dtype else ():
            part[name] = part[name].to(dtype)
        return part

    def noted(part: dict[str, Tensor]) -> dict[str, Tensor]:
        digests.update(
            origin.digests_of(part) if source and source.digests else dict.fromkeys(part)
        )
        return part

    with atomic_write(folder) as temporary:
        with saving_plainly(model):
            save_parts(
                model,
                (noted(rounded(merger(with_originals(model, part)))) for part in parts),
                temporary,
            )
        origin.write_files(source.code if source else code_files(model.config), temporary)
        origin.write_files(files, temporary)
        make_config_portable(temporary, model.config, digests, dtype)
        if merger.factors:
            merger.save_adapter(model.peft_config, temporary / ADAPTER)
        if tokenizer is not None:
            save_tokenizer(tokenizer, temporary)
        elif source is not None:
            origin.write_files(source.tokenizer, temporary)
            make_tokenizer_portable(temporary, generic=not any(temporary.glob("tokenization_*.py")))
            if "tokenizer.json" in source.tokenizer:
                tokenizer = PreTrainedTokenizerFast.from_pretrained(
                    temporary, trust_remote_code=False
                )
        if tokenizer is not None:
            set_stop_tokens(temporary, stop_ids(tokenizer, model.generation_config.eos_token_id))
        of_gates = noted(rounded({f"{ATTRIBUTE}.{name}": t for name, t in gate_weights.items()}))
        gate_weights = dict(zip(gate_weights, of_gates.values(), strict=True))
        if source is not None and source.digests:
            _carry_what_holds(source, digests, manifest, temporary)
        if manifest["gateskip"] is None:
            (temporary / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", "utf-8")
        else:
            write_gates(temporary, model.config, manifest, gate_weights)
            if (temporary / ADAPTER).exists():  # without the gates it is another model too
                mark_gated(temporary / ADAPTER, model.config)
        # safetensors writes for the owner alone, whatever the umask.
        for file in temporary.rglob("*.safetensors"):
            shutil.copymode(temporary / MANIFEST, file)
        fsync(*temporary.rglob("*"))


def complete_load(model: CausalLM, folder: str) -> None:
    """Gives a model that transformers has read from a gated folder all that `load` would."""
    restore_gates(model, ModelArguments(folder))
    if routers := read_json(folder, MANIFEST)["gateskip"]["routers"]:
        add_selection_biases(model, find_routers(model))
        for name, rule in routers.items():
            bias = find_blocks(model)[1].get_parameter(f"{name}.{ADDED_BIAS}")
            bias.copy_(torch.tensor(rule["bias"]))
    _remember_origin(model, folder)


def _remember_origin(model: CausalLM, given: str) -> None:
    """A hub model that megaplug did not save is left alone, so that loading fetches no more."""
    location, path = locate(given), _home_of(given)
    if (manifest := _manifest_of(path)) is None and not os.path.isdir(given):
        return
    described = (json.loads(Path(manifest).read_bytes())["gateskip"] if manifest else None) or {}
    # A base's own adapter and constants do not describe it with a further adapter merged in.
    is_whole = not location.adapters and not any(w.is_meta for w in model.parameters())
    digest, gates = described.get(_SETTLED_KEY) if is_whole else None, gates_of(model)
    settled = {_SETTLED_KEY: digest} if digest else {}
    adapter = origin.adapter_files(path) if is_whole else {}
    source = Origin(
        lineage=Lineage.after(given),
        tokenizer=origin.tokenizer_files(location.tokenizer),
        code=code_files(model.config),
        training_data=training_data_of(path),
        adapter=adapter,
        settled=origin.read_files(path, [SETTLED]) if settled else {},
        settled_keys=settled,
        gate_options=described.get("config", {}),
        loaded_options=dataclasses.asdict(gates.config) if gates else {},
        digests=origin.digests_of(unique_state(model)) if adapter or settled else {},
    )
    setattr(model, origin.ATTRIBUTE, source)


def _carry_what_holds(
    source: Origin, digests: Mapping[str, Any], manifest: dict[str, Any], temporary: Path
) -> None:
    """Adds the adapter and the settled constants of a loaded model, if they still describe it."""
    names = {*digests, *source.digests} - {_THRESHOLD}
    changed = [name for name in names if digests.get(name) != source.digests.get(name)]
    if source.adapter and not (temporary / ADAPTER).exists():
        if all(name.startswith(f"{ATTRIBUTE}.") for name in changed):
            origin.write_files(source.adapter, temporary)
        else:
            log.info("The weights have changed since loading, so their old adapter is not saved.")
    if source.settled_keys and changed:
        log.info("The model has changed since loading, so its settled constants are not saved.")
    elif source.settled_keys:
        origin.write_files(source.settled, temporary)
        manifest["gateskip"] |= source.settled_keys


def _manifest_of(path: str) -> str | None:
    try:
        return optional_file(path, MANIFEST)
    except HubError:
        # megaplug has never saved with a transformers before 5, so such a model has no gates.
        config = optional_file(path, "config.json")
        saver = json.loads(Path(config).read_bytes()).get("transformers_version") if config else ""
        if str(saver).startswith(("3.", "4.")):
            return None
        raise


def add_settled(folder: Path, constants: Constants) -> None:
    tensors = {f"input.{name}": factors for name, factors in constants.inputs.items()}
    tensors |= {f"output.{name}": torch.tensor(f) for name, f in constants.outputs.items()}
    with atomic_write(folder / SETTLED) as temporary:
        save_file(tensors, temporary)
        shutil.copymode(folder / MANIFEST, temporary)
    manifest = json.loads((folder / MANIFEST).read_bytes())
    manifest["gateskip"][_SETTLED_KEY] = _sha256(folder / SETTLED)
    with atomic_write(folder / MANIFEST) as temporary:
        temporary.write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def saved_gates(arguments: ModelArguments) -> SavedGates | None:
    """What a model's folder says of its gates, or None if it has none."""
    if arguments.from_scratch:
        return None
    path, tensors = _home_of(str(arguments.model_name_or_path)), None
    file = _manifest_of(path)
    try:
        if file is not None:
            manifest = json.loads(Path(file).read_bytes())
            refuse_newer_format(file, manifest["format_version"], FORMAT_VERSION, ModelError)
            described = manifest["gateskip"]
        elif (record := trainer_record(path)) is not None:
            file = os.path.join(path, TRAINER_STATE)
            described, tensors = trainer_checkpoint.read_gates(path, record)
        else:
            return None
        if described is None:
            return None
        # Training options that a later release adds play no part in what the model computes.
        known = {field.name for field in dataclasses.fields(GateSkipConfig)}
        options = {key: value for key, value in described["config"].items() if key in known}
        held = dict.fromkeys(("budget_start", "budget_end"), described["budget"])
        held |= dict.fromkeys(("budget_warmup_steps", "noise_steps", "distill_weight"), 0)
        config = GateSkipConfig.from_mapping(options | held)
        thresholds = {
            float(budget): torch.tensor(value, dtype=torch.float64).tolist()
            for budget, value in described.get("thresholds", {}).items()
        }
        branches = None if tensors else list(described["branches"])
        return SavedGates(path, branches, config, thresholds, described.get(_SETTLED_KEY), tensors)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{file} is damaged: {error!r}") from error


def _home_of(path: str) -> str:
    """The folder that describes a model: the last of its adapters that does, or else its base."""
    location = locate(path)
    for folder in *location.adapters[::-1], location.base:
        if _manifest_of(folder):
            return folder
        if os.path.exists(os.path.join(folder, GATE_WEIGHTS)):
            raise ModelError(f"{folder} holds {GATE_WEIGHTS}, but its {MANIFEST} is missing.")
        if read_json(folder, CONFIG).get("model_type") == MODEL_TYPE:
            raise ModelError(f"{folder} was saved with gates, but its {MANIFEST} is missing.")
        if trainer_record(folder):
            return folder
    return location.base


def require_budgets(arguments: ModelArguments, budgets: Sequence[float], key: str) -> None:
    """Raises unless the saved model can run at each of these budgets."""
    saved = saved_gates(arguments)
    for budget in budgets:
        if saved is None:
            raise ConfigError(f"{key} needs gates, but {arguments.model_name_or_path} has none.")
        nearest_budget(budget, {*saved.thresholds, saved.config.budget_end, 1.0}, key)


def restore_gates(model: CausalLM, arguments: ModelArguments) -> None:
    """Installs the gates that were saved with a model, if any were."""
    if (saved := saved_gates(arguments)) is not None:
        _load_gates(gates := install_gates(model, saved.config), saved)
        gates.to(model.dtype)  # which only the stand-ins follow
        save_gates_too(model)


def _load_gates(gates: Gates, saved: SavedGates) -> None:
    path = saved.folder
    if not saved.tensors and optional_file(path, GATE_WEIGHTS) is None:
        raise ModelError(f"{path} was saved with gates, but its {GATE_WEIGHTS} is missing.")
    if saved.branches not in (None, gates.names):
        raise ModelError(f"The gates in {path} were saved for other branches than this model's.")
    try:
        gates.load_state_dict(saved.tensors or load_file(str(optional_file(path, GATE_WEIGHTS))))
    except (SafetensorError, RuntimeError) as error:
        raise ModelError(f"The gates in {path} are damaged or not this model's: {error}") from error
    gates.thresholds = saved.thresholds
    if not gates.threshold.is_meta and (level := gates.threshold.mean()).isfinite():
        gates.level = float(level)


def saved_constants(
    arguments: ModelArguments, meta_model: CausalLM, settled: bool = True
) -> Constants | None:
    """The settled constants, or else the saved gates' means. It loads none of the weights."""
    if (saved := saved_gates(arguments)) is None:
        return None
    flops = {branch.name: branch.flops for branch in find_branches(meta_model)}
    path, means = saved.folder, dict.fromkeys(flops, 1.0)
    if not saved.config.stand_in_share:  # with stand-ins, no branch is scaled
        _load_gates(gates := Gates(saved.config, meta_model.config.hidden_size, flops), saved)
        means = gates.means_by_branch()
    # Constants that were settled for a base do not describe it with an adapter merged in.
    is_stale = locate(str(arguments.model_name_or_path)).adapters
    if saved.settled_sha256 is None or is_stale or not settled:
        return Constants(means)
    if (file := optional_file(path, SETTLED)) is None or _sha256(file) != saved.settled_sha256:
        raise ModelError(
            f"{path} was settled, but its {SETTLED} is {'damaged' if file else 'missing'}. "
            f"To fold the gates' means instead, remove settled_sha256 from its {MANIFEST}."
        )
    tensors = load_file(file)
    return Constants(
        {name: tensors[f"output.{name}"].item() for name in means},
        {name: tensors[key] for name in means if (key := f"input.{name}") in tensors},
    )


def saved_use(saved: SavedGates) -> list[float]:
    """How much the gates use each branch: its mean gate, with a skipped token counting as zero."""
    if saved.tensors:
        return list(saved.tensors["means"].tolist())
    with safe_open(str(optional_file(saved.folder, GATE_WEIGHTS)), "pt") as file:
        return list(file.get_tensor("means").tolist())


def _sha256(file: str | Path) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()
