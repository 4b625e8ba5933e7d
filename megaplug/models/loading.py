"""Opens a model's config, tokenizer and weights, from a folder or the hub, or makes new weights."""

import copy
import dataclasses
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedTokenizerFast,
)

from megaplug.config import ModelArguments
from megaplug.config.checking import nearest
from megaplug.errors import ConfigError, MegaplugError, ModelError
from megaplug.models.checkpoint import Checkpoint, optional_file
from megaplug.models.k2_horizon import K2HorizonConfig
from megaplug.models.routers import ADDED_BIAS, add_selection_biases, find_routers

log = logging.getLogger(__name__)


def load_config(arguments: ModelArguments) -> Any:
    """The model's own config, with the extra keys of the `model` block applied."""
    with _opening(arguments, "config") as path:
        if arguments.from_scratch:
            config = _scratch_config(arguments.scratch_config)
        else:
            config = AutoConfig.from_pretrained(path, trust_remote_code=arguments.trust_remote_code)
    fields = _fields(config)
    for key, value in arguments.extra.items():
        if key not in fields:
            continue
        current = getattr(config, key)
        if isinstance(current, dict) and isinstance(value, dict):
            value = {**current, **value}
        elif isinstance(current, float) and type(value) is int:
            value = float(value)
        try:
            setattr(config, key, value)
        except Exception as error:  # the config's validators raise types of their own
            raise ConfigError(f"model.{key} cannot be {value!r}. {_gist(error)}") from error
    return config


def fit_to_tokenizer(config: Any, tokenizer: Any) -> None:
    """Gives a new model its tokenizer's special tokens, and a row for each of its tokens."""
    config.vocab_size = max(config.vocab_size, len(tokenizer))
    config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id


def warn_of_unused_keys(arguments: ModelArguments, config: Any) -> None:
    known = _fields(config) | {field.name for field in dataclasses.fields(arguments)}
    for key in sorted(arguments.extra.keys() - _fields(config)):
        log.warning(
            "model.%s is ignored: neither megaplug nor the model's config has such a key. "
            "The nearest is model.%s.",
            key,
            nearest(key, known),
        )


def load_tokenizer(arguments: ModelArguments, config: Any) -> Any:
    """The tokenizer exactly as `tokenizer.json` states it.

    AutoTokenizer rebuilds the pipeline from a class name, and so drops SmolLM2's digit splitting.
    """
    key = "tokenizer_name_or_path" if arguments.tokenizer_name_or_path else "model_name_or_path"
    with _opening(arguments, "tokenizer", key) as path:
        tokenizer: Any
        if optional_file(path, "tokenizer.json"):
            tokenizer = PreTrainedTokenizerFast.from_pretrained(path, trust_remote_code=False)
        else:
            tokenizer = AutoTokenizer.from_pretrained(
                path, trust_remote_code=arguments.trust_remote_code
            )
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ModelError(f"model.{key}: {path} holds no tokenizer.json.")
    for role in ("bos", "eos"):
        token_id = getattr(config, f"{role}_token_id", None)
        token_id = token_id[0] if isinstance(token_id, list) else token_id
        if getattr(tokenizer, f"{role}_token") is None and token_id is not None:
            setattr(tokenizer, f"{role}_token", tokenizer.convert_ids_to_tokens(token_id))
    return tokenizer


def stop_token_ids(arguments: ModelArguments, config: Any) -> list[int]:
    """The tokens at which generation ends. A chat model often names more than one."""
    ids = config.eos_token_id
    with _opening(arguments, "generation config") as path:
        if optional_file(path, "generation_config.json"):
            ids = GenerationConfig.from_pretrained(path).eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or ())


def build_skeleton(arguments: ModelArguments, config: Any) -> Any:
    """The model without weights: enough to check a job against it before anything large loads."""
    with torch.device("meta"):
        return build_new(arguments, config, torch.float32, "eager")


def build_new(arguments: ModelArguments, config: Any, dtype: torch.dtype, attention: str) -> Any:
    """The model with random weights."""
    with _opening(arguments, "model"):
        return AutoModelForCausalLM.from_config(
            copy.deepcopy(config),
            dtype=dtype,
            trust_remote_code=arguments.trust_remote_code,
            attn_implementation=attention,
        )


def load_weights(
    arguments: ModelArguments, config: Any, dtype: torch.dtype | str, attention: str | None
) -> Any:
    """The pretrained model, on the CPU."""
    with _opening(arguments, "weights") as path:
        if isinstance(config, K2HorizonConfig):
            _require_experts(arguments, config)
        model, report = AutoModelForCausalLM.from_pretrained(
            path,
            config=copy.deepcopy(config),
            dtype=dtype,
            attn_implementation=attention,
            trust_remote_code=arguments.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # refused below, in better words
        )
    if missing := sorted(report["missing_keys"]):  # transformers has made them up at random
        raise ModelError(
            f"{path} lacks {len(missing)} of the model's weights, such as {missing[0]}."
        )
    if report["mismatched_keys"]:
        name, saved, wanted = min(report["mismatched_keys"])
        keys = ", ".join(f"model.{key}" for key in arguments.extra) or "its config.json"
        raise ModelError(f"{name} is {tuple(saved)} in {path}, but {tuple(wanted)} by {keys}.")
    if any(key.startswith("gateskip.") for key in report["unexpected_keys"]):
        raise ModelError(
            f"{path} has gates among its weights, as save_pretrained writes them, so their budget "
            "is unknown. Save a gated model with megaplug.save. To rescue this one, attach gates "
            "to it in transformers, and load its weights into that with strict=False."
        )
    if any(key.endswith(ADDED_BIAS) for key in report["unexpected_keys"]):
        _restore_added_biases(model, path)
    return model


def _require_experts(arguments: ModelArguments, config: Any) -> None:
    """transformers stacks whichever experts it finds, and cannot say which one is amiss."""
    stacks = {
        name: parameter.shape
        for name, parameter in build_skeleton(arguments, config).named_parameters()
        if parameter.ndim == 3
    }
    owners = tuple({name.partition("experts.")[0] + "experts." for name in stacks})
    checkpoint = Checkpoint.at(str(arguments.model_name_or_path))
    checkpoint.require(stacks, spare=lambda name: not name.startswith(owners))


@torch.no_grad()
def _restore_added_biases(model: Any, path: str) -> None:
    add_selection_biases(model, find_routers(model))
    biases = {name: p for name, p in model.named_parameters() if name.endswith(ADDED_BIAS)}
    checkpoint = Checkpoint.at(path)
    checkpoint.require({name: bias.shape for name, bias in biases.items()}, spare=lambda _: True)
    for name, bias in biases.items():
        bias.copy_(checkpoint.read(name))
    log.info("Restored the routers' selection biases, which transformers reports as unexpected.")


def _scratch_config(keys: dict[str, Any]) -> Any:
    if keys.get("model_type") not in CONFIG_MAPPING:
        raise ConfigError(
            f"model.scratch_config.model_type cannot be {keys.get('model_type')!r}. "
            "Allowed: k2_horizon, or a model type of transformers."
        )
    known = _fields(AutoConfig.for_model(keys["model_type"])) | {"rope_theta", "rope_scaling"}
    if unknown := sorted(keys.keys() - known):
        raise ConfigError(
            f"model.scratch_config.{unknown[0]} is not a key of {keys['model_type']}. "
            f"The nearest is {nearest(unknown[0], known)}."
        )
    return AutoConfig.for_model(**copy.deepcopy(keys))


@contextmanager
def _opening(
    arguments: ModelArguments, part: str, key: str = "model_name_or_path"
) -> Iterator[str]:
    """Yields the path under `key`, and words what goes wrong in reading from it."""
    if arguments.from_scratch and key == "model_name_or_path":
        key, path = "scratch_config", "a new model"
    else:
        _check_path(key, path := getattr(arguments, key))
    try:
        yield path
    except MegaplugError:
        raise
    except Exception as error:  # hub, tokenizers and safetensors share no base class
        advice = ""
        if "trust_remote_code" in str(error) and not arguments.trust_remote_code:
            advice = " If you trust its code, set model.trust_remote_code=true."
        raise ModelError(
            f"model.{key}: cannot load the {part} of {path}. {_gist(error)}{advice}"
        ) from error


def _check_path(key: str, path: str | None) -> None:
    if not path:
        raise ConfigError(
            f"model.{key} is not set. Allowed: a folder or a hub id. For the main job, "
            "add +experiment=gateskip; for a `model:` block of your own, see docs/configuration.md."
        )
    could_be_hub_id = path.count("/") <= 1 and not path.startswith(("/", "."))
    if not os.path.isdir(path) and (os.path.exists(path) or not could_be_hub_id):
        raise ConfigError(
            f"model.{key} cannot be {path!r}: it is not a folder. "
            "Allowed: a model's folder or a hub id."
        )
    needs_config = key == "model_name_or_path" and os.path.isdir(path)
    if needs_config and not os.path.exists(os.path.join(path, "config.json")):
        inner = os.path.join(path, "model")
        hint = f" Did you mean {inner}?" if os.path.isdir(inner) else ""
        raise ConfigError(f"model.{key}: {path} holds no config.json.{hint}")


def _fields(config: Any) -> set[str]:
    return {*config.to_dict(), *config.attribute_map}


def _gist(error: Exception) -> str:
    return " ".join(" ".join(str(error).splitlines()[:2]).split())
