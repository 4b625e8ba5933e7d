"""Runs a model with its GateSkip gates, in transformers alone. megaplug has written this file.

Every attention and MLP branch has a gate, whose logit is w . rmsnorm(h) + b. A token under the
threshold gets the branch's stand-in: a constant, and for an MLP also a narrow SwiGLU. Gates that
have no stand-ins scale the branch instead, by the logit's sigmoid, or by zero under the threshold.

The model is transformers' own, and the gates are hooks on it. They are frozen, and save no time:
`import megaplug` gives gates that train, and that really skip the work.

`config.json` is the plain model's, under another type, so that no loader runs it without its gates.
"""

import inspect
import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import cached_file

Keys = dict[str, Any]

MODEL_TYPE, MANIFEST, GATE_WEIGHTS = "megaplug_gated", "megaplug.json", "gateskip.safetensors"
_REPLACED = ("model_type", "architectures", "auto_map")
# A model's own class ignores the type. It does read this key, and stops at one that names no file.
_GUARD = "transformers_weights"
_NOTICE = (
    "this model needs its gates. Load it with AutoModelForCausalLM.from_pretrained, after `import "
    "megaplug` or with trust_remote_code=True. `megaplug export export.format=hf` folds them in."
)
_HUB = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
_NOT_OF_CONFIG = ("dtype", "torch_dtype", "quantization_config")


def mark_gated(folder: Path, config: Any) -> None:
    """Adds this file to a folder, and has `config.json` name it. An adapter gets that config."""
    file = folder / "config.json"
    keys = _plain(json.loads(file.read_bytes() if file.exists() else config.to_json_string()))
    keys = {f"plain_{key}" if key in _REPLACED else key: value for key, value in keys.items()}
    for part in keys.values():  # such as a text_config, which a class or a converter may pick out
        if isinstance(part, dict) and "model_type" in part:
            part.pop("architectures", None)
            part[_GUARD] = _NOTICE
    loaders = ["AutoModelForCausalLM"] + ["AutoModelForImageTextToText"] * ("vision_config" in keys)
    classes = {"AutoConfig": "GatedConfig"} | dict.fromkeys(loaders, "GatedForCausalLM")
    keys |= {"model_type": MODEL_TYPE, "architectures": ["GatedForCausalLM"], _GUARD: _NOTICE}
    keys["auto_map"] = {loader: f"modeling_gated.{name}" for loader, name in classes.items()}
    file.write_text(json.dumps(keys, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    shutil.copyfile(__file__, folder / "modeling_gated.py")


def write_gates(folder: Path, config: Any, manifest: Keys, tensors: dict[str, Tensor]) -> None:
    """Makes a gated folder of one that holds the plain model."""
    mark_gated(folder, config)
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
    save_file(tensors, folder / GATE_WEIGHTS)
    shutil.copymode(folder / MANIFEST, folder / GATE_WEIGHTS)


def save_plain(model: Any, folder: Any, *args: Any, **options: Any) -> bool:
    """The `save_pretrained` of the model's class. Returns whether this rank has written."""
    if options.get("push_to_hub"):
        raise ValueError("push_to_hub=True would upload no gates. Call model.push_to_hub instead.")
    type(model).save_pretrained(model, folder, *args, **options)
    is_main = options.get("is_main_process", True)
    return bool(getattr(model, "should_save_on_this_rank", bool)(is_main))


def plain_config(keys: Keys, path: str, trust_remote_code: bool, **options: Any) -> Any:
    """The plain model's config from a gated folder's keys, and the `options` that it leaves."""
    keys = _plain(keys)
    name, own_code = keys["model_type"], keys.get("auto_map", {}).get("AutoConfig")
    kind: Any = name in transformers.CONFIG_MAPPING and transformers.CONFIG_MAPPING[name]
    if own_code and trust_remote_code and (not kind or kind.__module__.startswith("transformers.")):
        kind = get_class_from_dynamic_module(own_code, path, **_only(options, _HUB))
        kind.register_for_auto_class()
    if not kind:
        remedy = "pass trust_remote_code=True" if own_code else "`import megaplug`, if that has it"
        raise ValueError(f"transformers has no model of type {name}, which {path} needs: {remedy}.")
    held_back = {key: options.pop(key) for key in _NOT_OF_CONFIG if key in options}
    config, unused = kind.from_dict(keys, name_or_path=path, return_unused_kwargs=True, **options)
    return config, unused | held_back


def _plain(keys: Keys) -> Keys:
    keys = {k: _plain(v) if isinstance(v, dict) else v for k, v in keys.items() if k != _GUARD}
    if keys.get("model_type") == MODEL_TYPE:
        keys = {key: value for key, value in keys.items() if key not in _REPLACED}
        keys |= {key: keys.pop(f"plain_{key}") for key in _REPLACED if f"plain_{key}" in keys}
    return keys


def _only(options: Keys, names: Any) -> Keys:
    return {name: options[name] for name in names if name in options}


class GatedConfig(transformers.PretrainedConfig):  # type: ignore[misc]
    """Holds the keys as they are stored. Only the plain model's config knows how to read them."""

    model_type: ClassVar[str] = MODEL_TYPE

    @classmethod
    def from_dict(cls, config_dict: Keys, **options: Any) -> Any:
        config: Any = cls(name_or_path=str(options.pop("name_or_path", "")))
        vars(config).update(config_dict | _only(options, {*config_dict} - {*_NOT_OF_CONFIG}))
        return (config, options) if options.pop("return_unused_kwargs", False) else config


class GatedForCausalLM(transformers.PreTrainedModel):  # type: ignore[misc]
    """Only a loader. `from_pretrained` returns the plain model's class, with the gates on it."""

    config_class = GatedConfig

    def __init__(self, *_: Any, **__: Any) -> None:
        raise ValueError(f"A config is not enough: {_NOTICE}")

    @classmethod
    def from_pretrained(cls, path: Any, *args: Any, config: Any = None, **options: Any) -> Any:
        path, hub = str(path), _only(options, _HUB)
        if cached_file(
            path, "adapter_config.json", _raise_exceptions_for_missing_entries=False, **hub
        ):
            raise ValueError(f"{path} is a LoRA adapter with gates. Open it with megaplug.load.")
        cached_file(path, GATE_WEIGHTS, **hub)
        folder = Path(str(cached_file(path, MANIFEST, **hub))).parent
        keys = (config or GatedConfig.from_pretrained(path, **hub)).to_dict()
        trusted = bool(options.pop("trust_remote_code", False))
        adapter_options = dict(options.pop("adapter_kwargs", None) or {})
        plain, options = plain_config(keys, path, trusted, **options)
        loader: Any = transformers.AutoModelForCausalLM
        loader = transformers.AutoModelForImageTextToText if "vision_config" in keys else loader
        loaded = loader.from_pretrained(
            path, *args, config=plain, trust_remote_code=trusted, **options
        )
        cls.add_gates(model := loaded[0] if isinstance(loaded, tuple) else loaded, folder)
        if adapter := adapter_options.pop("_adapter_model_path", None):  # it names this as its base
            model.load_adapter(str(adapter), adapter_kwargs=adapter_options)
        return loaded

    @staticmethod
    def add_gates(model: Any, folder: Path) -> None:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        model.frozen_gates = FrozenGates(model, manifest, load_file(folder / GATE_WEIGHTS))
        model.save_pretrained = model.frozen_gates.save_pretrained


class FrozenGates:
    """It is no module, so that casting the model leaves the gates in fp32."""

    def __init__(self, model: Any, manifest: Keys, tensors: dict[str, Tensor]) -> None:
        self.model, self.manifest, described = model, manifest, manifest["gateskip"]
        self.tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        self.kind, self.count = described["config"]["kind"], len(described["branches"])
        self.seen: dict[int, tuple[Tensor, ...]] = {}  # a branch's gates, its mask and its input
        self.biases: dict[str, Tensor] = {}  # by their names in the saved weights

        lists = (m for m in model.get_decoder().modules() if isinstance(m, nn.ModuleList))
        blocks = next(found for found in lists if 2 * len(found) == self.count)
        model.base_model.register_forward_pre_hook(self.begin_pass, with_kwargs=True)
        for branch, (norm, last) in enumerate(described["modules"]):
            blocks.get_submodule(norm).register_forward_hook(partial(self.read, branch))
            blocks.get_submodule(last).register_forward_hook(partial(self.scale, branch))
        prefix = next(name for name, module in model.named_modules() if module is blocks)
        for name, rule in described["routers"].items():
            bias = torch.tensor(rule["bias"], dtype=torch.float32, device="cpu")
            self.biases[f"{prefix}.{name}.selection_bias"] = bias
            hook = partial(_route, rule, bias)
            blocks.get_submodule(name).register_forward_hook(hook, prepend=True)

    def begin_pass(self, module: nn.Module, args: Any, kwargs: Keys) -> None:
        """Finds each text's first token, which later ones attend to most, and which never skips."""
        given = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        ids, mask, places = map(given.get, ("input_ids", "attention_mask", "position_ids"))
        tokens = given["inputs_embeds"] if ids is None else ids
        cache, length = given.get("past_key_values", given.get("cache")), tokens.shape[1]
        counted = torch.arange(length, device=tokens.device)
        counted = counted + (0 if cache is None else cache.get_seq_length())
        first, real = counted == 0, tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
        if isinstance(mask, Tensor) and mask.ndim == 2:
            first, real = (mask.bool().cumsum(1) == 1)[:, -length:], mask[:, -length:].bool()
        if places is not None and places.ndim == 2:
            first, counted = first | (places == 0), places
        self.first = first & real
        if self.kind == "random":
            self.seeds = _hash(_hash(real.long() * 0 if ids is None else ids.long()) + counted)

    def read(self, branch: int, _: nn.Module, args: Any, x: Tensor) -> None:
        residual = args[0].detach().float()
        if (device := residual.device) != self.tensors["weight"].device and not branch:
            self.tensors = {name: tensor.to(device) for name, tensor in self.tensors.items()}
        weight, bias = (self.tensors[name][branch].to(device) for name in ("weight", "bias"))
        threshold = self.tensors["threshold"].expand(self.count)[branch].to(device)
        with torch.autocast(device.type, enabled=False):
            normed = nn.functional.rms_norm(residual, residual.shape[-1:], eps=1e-6)
            if self.kind == "vector":  # a gate for each channel
                gate = nn.functional.linear(normed, weight, bias).sigmoid()
                logit = gate.mean(-1).logit()
            else:
                logit = normed @ (weight if self.kind == "scalar" else 0 * weight) + bias
                gate = logit.sigmoid()[..., None]
        if self.kind == "random":  # logistic noise, from a hash of the token and its position
            draws = _hash(self.seeds.to(device) + branch) % 2**20
            logit = logit + ((draws + 0.5) / 2**20).float().logit()
        self.seen[branch] = gate, ((logit >= threshold) | self.first.to(device))[..., None], x

    def scale(self, branch: int, _: nn.Module, args: Any, output: Any) -> Any:
        update = output[0] if isinstance(output, tuple) else output
        gate, kept, x = self.seen.pop(branch)
        if "stand_ins.offset" in self.tensors:
            update = torch.where(kept, update, self.stand_in(branch, x).to(update))
        else:
            update = update * (gate * kept).to(update).view(*update.shape[:-1], -1)
        return (update, *output[1:]) if isinstance(output, tuple) else update

    def stand_in(self, branch: int, x: Tensor) -> Tensor:
        offset, (layer, is_mlp) = self.tensors["stand_ins.offset"][branch].to(x), divmod(branch, 2)
        if not is_mlp:
            return offset
        gate, up, down = (
            self.tensors[f"stand_ins.{n}"][layer].to(x) for n in ("gate", "up", "down")
        )
        return nn.functional.linear(nn.functional.silu(x @ gate.T) * (x @ up.T), down, offset)

    def save_pretrained(self, save_directory: Any, *args: Any, **options: Any) -> None:
        if self.biases:
            state = options.get("state_dict") or self.model.state_dict()
            options["state_dict"] = state | self.biases
        if save_plain(self.model, save_directory, *args, **options):
            self.manifest["gateskip"].pop("settled_sha256", None)  # its file is not carried along
            write_gates(Path(save_directory), self.model.config, self.manifest, self.tensors)


def _route(rule: Keys, bias: Tensor, _: nn.Module, args: Any, output: Any) -> Any:
    """A selection bias takes part in choosing a token's experts, but not in weighing them."""
    logits = output[0].float()
    scores = logits.softmax(-1) if rule["score_func"] == "softmax" else logits.sigmoid()
    chosen = (scores + bias.to(scores.device)).topk(rule["top_k"]).indices
    weights = scores.gather(1, chosen)
    if rule["normalizes"]:
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    return output[0], (weights * rule["scale"]).to(output[1].dtype), chosen


def _hash(values: Tensor) -> Tensor:
    for _ in range(2):
        values = ((values ^ (values >> 16)) & 0xFFFFFFFF) * 0x45D9F3B & 0xFFFFFFFF
    return values ^ (values >> 16)
