"""Keeps secrets out of what Hydra, its launchers and W&B store by themselves.

They record the command line and the composed config. So a secret on the command line moves into
the environment before they see it, and one from a config file is hidden in Hydra's copies.
"""

import itertools
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.resolvers import oc

from megaplug.base.redaction import (
    KeyPath,
    Withheld,
    is_secret,
    leaves,
    mapped,
    redacted_config,
    secrets_in,
    variable_is_secret,
    with_secrets_replaced,
    withheld,
)
from megaplug.cli import overrides

_VARIABLE = re.compile(r"MEGAPLUG_\w+_SECRET")
_DEFAULT = re.compile(r"(\$\{oc\.env:\w+,\s*)(?!null\})([\w.+/=-]+)(?=\})")
# A value from the environment that a user's code is given, and that is no path or plain word.
_OPAQUE = re.compile(r"(?![/~.])(?=.*\d|.*://)\S{12,}")


def conceal(argument: str) -> str:
    """Moves an override's secrets into environment variables, and returns one that reads them."""
    if (override := overrides.parse(argument)) is None or "=" not in argument:
        return argument
    if override.is_sweep_override() and not override.is_choice_sweep():
        return argument
    given = override.value().list if override.is_sweep_override() else [override.value()]
    choices = [override._convert_value(choice) for choice in given]
    changed = mapped(_move_secrets, choices, tuple(override.key_or_group.split(".")))
    if changed == choices:
        return argument
    return f"{argument.partition('=')[0]}={','.join(map(_to_override, changed))}"


def reminder(command_line: str) -> str:
    """The end of a sentence that offers a command to repeat."""
    names = ", ".join(dict.fromkeys(_VARIABLE.findall(command_line)))
    return f", with the secrets that you gave exported as {names}" if names else ""


def resolve_config(composed: DictConfig) -> Any:
    """Returns the config as plain values. From here on the process withholds its secrets."""
    withheld.become(Withheld())
    for path, parent, key in _interpolations(composed, ()):
        with _watching_environment() as variables:
            if OmegaConf.is_config(value := parent[key]):
                OmegaConf.to_container(value, resolve=True)
        if variables:
            withheld.unresolved[path] = _raw(parent)[key]
        for name in variables:
            in_a_list = "_target_" in str(_raw(parent)[key])
            is_users = path[0] == "callbacks" or "_target_" in parent or in_a_list
            text = os.environ.get(name, "")
            if variable_is_secret(name) or (is_users and _OPAQUE.fullmatch(text)):
                withheld.secrets.add(text)
    values = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    withheld.secrets |= {secret for _, secret in secrets_in(values)}
    return values


class HidingSecrets(Callback):
    """Hides secrets in the configs that Hydra writes to multirun.yaml, and that submitit pickles.

    A job composes its own config from the files, so it still gets the real values.
    """

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        _hide(config)

    def on_job_end(self, config: DictConfig, job_return: Any, **_: Any) -> None:
        for copy in (config, job_return.cfg, job_return.hydra_cfg):
            _hide(copy)


def _hide(config: DictConfig) -> None:
    if "hydra" in config:
        _hide_in(config.hydra.job, "env_set")  # the launcher needs the rest of that block
    for key in config:
        if key != "hydra":
            _hide_in(config, key)


def _hide_in(parent: DictConfig, key: Any) -> None:
    if (hidden := redacted_config(raw := _raw(parent)[key], (str(key),))) != raw:
        with flag_override(parent, ["readonly", "struct"], False):
            parent[key] = hidden


def _raw(node: DictConfig) -> Any:
    return OmegaConf.to_container(node, resolve=False)


def _move_secrets(path: KeyPath, value: Any) -> Any:
    if is_secret(path, value):
        if "${" in str(value):
            return _DEFAULT.sub(lambda found: found[1] + _export(path, found[2]), value)
        reference = _export(path, str(value))
        return reference if isinstance(value, str) else f"${{oc.decode:{reference}}}"
    if isinstance(value, str):
        return with_secrets_replaced(value, lambda secret: _export(path, secret))
    return value


def _export(path: KeyPath, secret: str) -> str:
    stem = re.sub(r"\W", "_", "_".join(path), flags=re.ASCII).upper()
    names = (f"MEGAPLUG_{stem}{f'_{n}' * (n > 1)}_SECRET" for n in itertools.count(1))
    name = next(name for name in names if os.environ.setdefault(name, secret) == secret)
    return f"${{oc.env:{name}}}"


def _to_override(value: Any) -> str:
    """Writes a value in Hydra's grammar for overrides."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_to_override(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_to_override, value)) + "]"
    if isinstance(value, str):
        return QuotedString(value, Quote.double).with_quotes()
    return json.dumps(value)


def _interpolations(node: DictConfig, path: KeyPath) -> Iterator[tuple[KeyPath, DictConfig, Any]]:
    """Yields the keys whose value has an interpolation. A list counts as one value."""
    for key, raw in _raw(node).items():
        if isinstance(raw, dict):
            yield from _interpolations(node[key], (*path, str(key)))
        elif any("${" in str(value) for _, value in leaves(raw)):
            yield (*path, str(key)), node, key


@contextmanager
def _watching_environment() -> Iterator[list[str]]:
    """Yields the variables that are read, also by way of other keys."""
    names: list[str] = []

    def read(name: str, *default: Any) -> str | None:
        names.append(name)
        return oc.env(name, *default)

    OmegaConf.register_new_resolver("oc.env", read, replace=True)
    try:
        yield names
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
