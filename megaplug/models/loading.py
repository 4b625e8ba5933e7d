"""Opens a model's config, tokenizer and weights, from a folder or the hub."""

import copy
import dataclasses
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils import cached_file

from megaplug.config import ModelArguments
from megaplug.config.checking import nearest
from megaplug.errors import ConfigError, MegaplugError, ModelError

log = logging.getLogger(__name__)


def load_config(arguments: ModelArguments) -> Any:
    """The model's own config, with the extra keys of the `model` block applied."""
    with _opening(arguments, "config") as path:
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
    with _opening(arguments, "tokenizer") as path:
        tokenizer: Any
        if optional_file(path, "tokenizer.json"):
            tokenizer = PreTrainedTokenizerFast.from_pretrained(path, trust_remote_code=False)
        else:
            tokenizer = AutoTokenizer.from_pretrained(
                path, trust_remote_code=arguments.trust_remote_code
            )
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ModelError(f"model.model_name_or_path: {path} holds no tokenizer.json.")
    for role in ("bos", "eos"):
        token_id = getattr(config, f"{role}_token_id", None)
        token_id = token_id[0] if isinstance(token_id, list) else token_id
        if getattr(tokenizer, f"{role}_token") is None and token_id is not None:
            setattr(tokenizer, f"{role}_token", tokenizer.convert_ids_to_tokens(token_id))
    return tokenizer


def build_skeleton(arguments: ModelArguments, config: Any) -> Any:
    """The model without weights: enough to check a job against it before anything large loads."""
    with _opening(arguments, "model"), torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            copy.deepcopy(config),
            trust_remote_code=arguments.trust_remote_code,
            attn_implementation="eager",
        )


def load_weights(
    arguments: ModelArguments, config: Any, dtype: torch.dtype | str, attention: str | None
) -> Any:
    """The pretrained model, on the CPU."""
    with _opening(arguments, "weights") as path:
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
    return model


def optional_file(path: str, name: str) -> str | None:
    """The local path of one of a model's files, or None if the model has no such file."""
    found: str | None = cached_file(
        path,
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return found


@contextmanager
def _opening(arguments: ModelArguments, part: str) -> Iterator[str]:
    path = arguments.model_name_or_path
    if not path:
        raise ConfigError(
            "model.model_name_or_path is not set. Allowed: a folder or a hub id. For the main job, "
            "add +experiment=gateskip; for a `model:` block of your own, see docs/configuration.md."
        )
    could_be_hub_id = path.count("/") <= 1 and not path.startswith(("/", "."))
    if not os.path.isdir(path) and (os.path.exists(path) or not could_be_hub_id):
        raise ConfigError(
            f"model.model_name_or_path cannot be {path!r}: it is not a folder. "
            "Allowed: a model's folder or a hub id."
        )
    if os.path.isdir(path) and not os.path.exists(os.path.join(path, "config.json")):
        inner = os.path.join(path, "model")
        hint = f" Did you mean {inner}?" if os.path.isdir(inner) else ""
        raise ConfigError(f"model.model_name_or_path: {path} holds no config.json.{hint}")
    try:
        yield path
    except MegaplugError:
        raise
    except Exception as error:  # hub, tokenizers and safetensors share no base class
        advice = ""
        if "trust_remote_code" in str(error) and not arguments.trust_remote_code:
            advice = " If you trust its code, set model.trust_remote_code=true."
        raise ModelError(
            f"model.model_name_or_path: cannot load the {part} of {path}. {_gist(error)}{advice}"
        ) from error


def _fields(config: Any) -> set[str]:
    return {*config.to_dict(), *config.attribute_map}


def _gist(error: Exception) -> str:
    return " ".join(" ".join(str(error).splitlines()[:2]).split())
