"""Opens a model's config, tokenizer and weights, from a folder or the hub, or makes new weights."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from megaplug.base.causal_lm import CausalLM
from megaplug.config import ModelArguments
from megaplug.errors import ConfigError, MegaplugError, ModelError
from megaplug.models.experts.routers import ADDED_BIAS
from megaplug.models.fast import native_sparse
from megaplug.models.io.adapters import adapter_settings
from megaplug.models.io.checkpoint import fitted_to_weights, open_checkpoint, plain_config
from megaplug.models.io.context_length import Scaling, extend_context
from megaplug.models.io.files import HubError, first_file, optional_file
from megaplug.models.io.generation_config import FILE as GENERATION_CONFIG
from megaplug.models.io.generation_config import read_generation_config
from megaplug.models.io.location import (
    TOKENIZERS,
    Location,
    check_path,
    locate,
    read_json,
    require_config,
)
from megaplug.models.io.matching import require_numbered_experts
from megaplug.models.io.overrides import override, refuse_unknown_keys
from megaplug.models.io.portable_tokenizer import SENTENCEPIECE
from megaplug.models.io.remote_code import log_unused_remote_code
from megaplug.models.io.tensor_files import WEIGHT_FILES, may_store_head
from megaplug.models.io.towers import language_config
from megaplug.models.io.weights import (
    load_tensors,
    materialize_k2_horizon,
    refuse_stray_gates,
    refuse_twice_stored,
    require_exact_load,
    restore_added_biases,
    restore_companions,
)
from megaplug.models.k2_horizon import K2HorizonConfig


def load_config(arguments: ModelArguments) -> Any:
    """The language model's own config, with the extra keys of the `model` block applied."""
    with _opening(arguments, "config") as path:
        if arguments.from_scratch:
            config = _scratch_config(arguments.scratch_config)
        else:
            config = _saved_config(locate(path), arguments.trust_remote_code)
    refuse_unknown_keys(arguments, config)
    saved = Scaling.of(config)
    for key, value in arguments.extra.items():
        try:
            override(config, key, value)
        except Exception as error:  # the config's validators raise types of their own
            raise ConfigError(f"model.{key} cannot be {value!r}. {_summary(error)}") from error
    if arguments.extra:
        extend_context(config, arguments.extra, saved)
        _require_reloadable(arguments, config)
    if native_sparse.is_ours(arguments.attn_implementation):
        native_sparse.set_pattern(config, arguments.native_sparse)
    return config if arguments.from_scratch else _fitted_to_weights(arguments, config)


def fit_to_tokenizer(config: Any, tokenizer: Any) -> None:
    """Gives a new model its tokenizer's special tokens, and a row for each of its tokens."""
    config.vocab_size = max(config.vocab_size, len(tokenizer))
    config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id


def load_tokenizer(arguments: ModelArguments, config: Any) -> Any:
    """The tokenizer exactly as `tokenizer.json` states it.

    AutoTokenizer rebuilds the pipeline from a class name, and so drops SmolLM2's digit splitting.
    """
    key = "tokenizer_name_or_path" if arguments.tokenizer_name_or_path else "model_name_or_path"
    with _opening(arguments, "tokenizer", key) as path:
        tokenizer: Any
        if key == "model_name_or_path" or not optional_file(path, "tokenizer.json"):
            path = locate(path).tokenizer
        optional_file(path, "tokenizer_config.json")  # transformers takes a hub error for absence
        if optional_file(path, "tokenizer.json"):
            tokenizer = PreTrainedTokenizerFast.from_pretrained(path, trust_remote_code=False)
        elif os.path.isdir(path) and not first_file(path, TOKENIZERS):
            raise _no_tokenizer(key, path)
        else:
            tokenizer = AutoTokenizer.from_pretrained(
                path, trust_remote_code=arguments.trust_remote_code
            )
        _refuse_overlooked_files(tokenizer, path)
        if not tokenizer.chat_template:  # an image-text model's may be its processor's alone
            with suppress(HubError):
                tokenizer.chat_template = read_json(path, "chat_template.json").get("chat_template")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise _no_tokenizer(key, path)
    for role in ("bos", "eos"):
        token_id = getattr(config, f"{role}_token_id", None)
        token_id = token_id[0] if isinstance(token_id, list) else token_id
        if getattr(tokenizer, f"{role}_token") is None and token_id is not None:
            setattr(tokenizer, f"{role}_token", tokenizer.convert_ids_to_tokens(token_id))
    return tokenizer


def _no_tokenizer(key: str, path: str) -> ModelError:
    return ModelError(
        f"model.{key}: {path} holds no tokenizer.json. Set model.tokenizer_name_or_path to a "
        "folder or hub id that has the model's tokenizer."
    )


def stop_token_ids(arguments: ModelArguments, config: Any) -> list[int]:
    """The tokens at which generation ends. A chat model often names more than one."""
    path = str(arguments.model_name_or_path)
    saved = None if arguments.from_scratch else _generation_config(locate(path))
    ids = getattr(saved, "eos_token_id", None)
    ids = config.eos_token_id if ids is None else ids
    return [ids] if isinstance(ids, int) else list(ids or ())


def build_meta_model(arguments: ModelArguments, config: Any) -> CausalLM:
    """The model without weights: enough to check a job against it before anything large loads."""
    with torch.device("meta"):
        return build_new(arguments, config, torch.float32, "eager")


def build_new(
    arguments: ModelArguments, config: Any, dtype: torch.dtype, attention: str
) -> CausalLM:
    """The model with random weights."""
    with _opening(arguments, "model"):
        model: CausalLM = AutoModelForCausalLM.from_config(
            copy.deepcopy(config),
            dtype=dtype,
            trust_remote_code=arguments.trust_remote_code,
            attn_implementation=attention,
        )
    return model


def load_weights(
    arguments: ModelArguments, config: Any, dtype: torch.dtype | str, attention: str | None
) -> CausalLM:
    """The pretrained model, on the CPU."""
    with _opening(arguments, "weights") as path:
        if isinstance(config, K2HorizonConfig):
            return _load_k2_horizon(arguments, config, dtype, attention)
        checkpoint, meta_model = open_checkpoint(path, config), build_meta_model(arguments, config)
        saved_names = list(checkpoint.tensors)
        refuse_twice_stored(path, saved_names, meta_model.base_model_prefix)
        refuse_stray_gates(path, saved_names)
        require_numbered_experts(path, saved_names)
        options = {
            "config": copy.deepcopy(config),
            "attn_implementation": attention,
            "output_loading_info": True,
            "ignore_mismatched_sizes": True,  # refused below, in better words
        }
        model: CausalLM
        if checkpoint.is_plain:
            model, report = AutoModelForCausalLM.from_pretrained(
                checkpoint.location.base,
                dtype=dtype,
                trust_remote_code=arguments.trust_remote_code,
                **options,
            )
        else:
            model, report = load_tensors(meta_model, checkpoint, dtype, **options)
        restore_companions(model, checkpoint)
    require_exact_load(model, arguments, saved_names, report)
    if any(key.endswith(ADDED_BIAS) for key in report["unexpected_keys"]):
        restore_added_biases(model, path)
    return model


def _saved_config(location: Location, trust_remote_code: bool) -> Any:
    """Every command comes here before it does any work, so what cannot load is refused here."""
    for adapter in location.adapters:
        adapter_settings(adapter)
    require_config("model.model_name_or_path", location.base)
    config = language_config(plain_config(location.base, trust_remote_code))
    _generation_config(location)
    return config


def _generation_config(location: Location) -> Any:
    return read_generation_config(location.holder_of(GENERATION_CONFIG))


def _fitted_to_weights(arguments: ModelArguments, config: Any) -> Any:
    """Looks at the weights, unless they would have to be downloaded and can tell nothing."""
    with _opening(arguments, "weights") as path:
        location, tied = locate(path), getattr(config, "tie_word_embeddings", False)
        if os.path.isdir(location.base):
            if not first_file(location.base, [*WEIGHT_FILES, "params.json"]):
                return config
        elif not location.adapters and not (tied and may_store_head(location.base)):
            return config
        checkpoint = open_checkpoint(path, config)
        if not (tied or location.adapters):
            return config
        fitted = fitted_to_weights(config, checkpoint, build_meta_model(arguments, config))
    if arguments.extra.get("tie_word_embeddings") and not fitted.tie_word_embeddings:
        raise ConfigError(
            f"model.tie_word_embeddings cannot be true: the head in {path} differs from its "
            "embedding."
        )
    return fitted


def _load_k2_horizon(
    arguments: ModelArguments, config: Any, dtype: torch.dtype | str, attention: str | None
) -> CausalLM:
    if arguments.trust_remote_code:
        log_unused_remote_code(config)
    if not isinstance(dtype, torch.dtype):
        dtype = (config.dtype or torch.float32) if dtype == "auto" else getattr(torch, dtype)
    with torch.device("meta"):
        model = build_new(arguments, config, dtype, attention or "sdpa")
    return materialize_k2_horizon(model, str(arguments.model_name_or_path), arguments.cut_short)


def _require_reloadable(arguments: ModelArguments, config: Any) -> None:
    """Some keys are checked against each other only as a config is saved or opened."""
    try:
        type(config).from_dict(config.to_dict())
    except Exception as error:  # the config's validators raise types of their own
        keys = ", ".join(f"model.{key}" for key in arguments.extra)
        raise ConfigError(
            f"The model's config is not valid with {keys}. {_summary(error)}"
        ) from error


def _refuse_overlooked_files(tokenizer: Any, path: str) -> None:
    """transformers goes on without a file that the hub has failed to give it."""
    pipeline = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
    has_pieces = getattr(pipeline, "byte_fallback", False)
    lacking = {
        "chat_template.jinja": not tokenizer.chat_template,
        SENTENCEPIECE: has_pieces and not getattr(tokenizer, "vocab_file", None),
    }
    for name in (name for name, lacks in lacking.items() if lacks and not os.path.isdir(path)):
        if optional_file(path, name):
            raise ModelError(f"The hub failed while {name} of {path} was read. Try again.")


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
            f"model.{key}: cannot load the {part} of {path}. {_summary(error)}{advice}"
        ) from error


def _check_path(key: str, path: str | None) -> None:
    if not path:
        raise ConfigError(
            f"model.{key} is not set. Allowed: a folder or a hub id. For the main job, "
            "add +experiment=gateskip; for a `model:` block of your own, see docs/mindspeed.md."
        )
    check_path(f"model.{key}", path)


def _summary(error: Exception) -> str:
    return " ".join(" ".join(str(error).splitlines()[:2]).split())
