"""The callbacks that a config names under `callbacks`."""

import functools
from collections.abc import Iterator
from typing import Any

from megaplug import targets
from megaplug.callback import Callback, Metrics, Step
from megaplug.config import JobConfig
from megaplug.errors import ConfigError


def check_targets(job: JobConfig) -> None:
    """Nothing is built yet: a callback may open files, or ask for its rank."""
    for key, target in _named(job):
        if isinstance(found := targets.find(target, key), type) and not issubclass(found, Callback):
            raise _not_a_callback(key, found)


def build_callbacks(job: JobConfig) -> list[Callback]:
    callbacks = []
    for key, target in _named(job):
        if not isinstance(callback := targets.build(target, key), Callback):
            raise _not_a_callback(key, type(callback))
        for hook in ("on_step_end", "on_train_end"):
            setattr(callback, hook, functools.partial(_figures, key, getattr(callback, hook)))
        callbacks.append(callback)
    return callbacks


def _named(job: JobConfig) -> Iterator[tuple[str, Any]]:
    return ((f"callbacks.{name}", one) for name, one in job.callbacks.items() if one is not None)


def _figures(key: str, hook: Any, *step: Step) -> Metrics:
    """A user's hook may return nothing, or tensors."""
    returned = hook(*step) or {}
    try:
        figures = {str(name): float(value) for name, value in returned.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise ConfigError(f"{key} returned {returned!r}. Allowed: numbers by name.") from None
    if taken := [name for name in figures if name == "step" or name.startswith("train/")]:
        raise ConfigError(f"{key} returned {taken[0]}. Allowed: other names than the trainer's.")
    return figures


def _not_a_callback(key: str, kind: type) -> ConfigError:
    return ConfigError(f"{key} cannot be a {kind.__name__}. Allowed: a megaplug.Callback.")
