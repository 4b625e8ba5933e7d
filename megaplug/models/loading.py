"""Opens a model's config, tokenizer and weights, from a folder or the hub, or makes new weights."""

import copy
import dataclasses
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from megaplug.config import ModelArguments
from megaplug.config.checking import nearest
from megaplug.errors import ConfigError, MegaplugError, ModelError
from megaplug.models.checkpoint import optional_file
from megaplug.models.k2_horizon import K2HorizonConfig
from megaplug.models.remote_code import warn_if_passed_over
from megaplug.models.routers import ADDED_BIAS
from megaplug.models.weights import fill, refuse_stray_gates, restore_added_biases

log = logging.getLogger(__name__)

_OLD_ROPE_KEYS = {"rope_theta", "rope_scaling"}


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
            "rope_parameters" if key in _OLD_ROPE_KEYS else nearest(key, known),
        )
    if arguments.from_scratch:
        # Not an error: some models read keys that their config does not declare.
        declared = _fields(type(config)()) | _OLD_ROPE_KEYS
        for key in sorted(arguments.scratch_config.keys() - declared):
            log.warning(
                "model.scratch_config.%s may have no effect: %s declares no such key. "
                "The nearest is %s.",
                *(key, config.model_type, nearest(key, declared)),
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
    if file := optional_file(str(arguments.model_name_or_path), "generation_config.json"):
        try:
            ids = json.loads(Path(file).read_bytes()).get("eos_token_id", ids)
        except (ValueError, AttributeError) as error:
            log.warning("%s is damaged, so its stop tokens are left out: %s", file, error)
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
            return _load_k2_horizon(arguments, config, dtype, attention)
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
    refuse_stray_gates(path, report["unexpected_keys"])
    if any(key.endswith(ADDED_BIAS) for key in report["unexpected_keys"]):
        restore_added_biases(model, path)
    return model


def _load_k2_horizon(
    arguments: ModelArguments, config: Any, dtype: torch.dtype | str, attention: str | None
) -> Any:
    if arguments.trust_remote_code:
        warn_if_passed_over(config)
    if not isinstance(dtype, torch.dtype):
        dtype = (config.dtype or torch.float32) if dtype == "auto" else getattr(torch, dtype)
    with torch.device("meta"):
        model = build_new(arguments, config, dtype, attention or "sdpa")
    return fill(model, str(arguments.model_name_or_path), arguments.cut_short)


def _scratch_config(keys: dict[str, Any]) -> Any:
    if keys.get("model_type") not in CONFIG_MAPPING:
        raise ConfigError(
            f"model.scratch_config.model_type cannot be {keys.get('model_type')!r}. "
            "Allowed: k2_horizon, or a model type of transformers."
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
            "add +experiment=gateskip; for a `model:` block of your own, see docs/mindspeed.md."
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
