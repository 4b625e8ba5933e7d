"""The callbacks that a config names under `callbacks`."""

import json
import logging
from collections.abc import Iterator
from typing import Any

from megaplug import targets
from megaplug.callback import Callback, Metrics, Step
from megaplug.config import JobConfig
from megaplug.errors import ConfigError

log = logging.getLogger(__name__)

_HOOKS = "on_train_start, on_step_end and on_train_end"


class UserCallback(Callback):
    """Passes on the public hooks. A user's may return nothing, or tensors."""

    def __init__(self, key: str, callback: Callback) -> None:
        self._key, self._callback = key, callback

    @property
    def state_key(self) -> str:
        return self._key

    def on_train_start(self) -> None:
        self._callback.on_train_start()

    def on_step_end(self, step: Step) -> Metrics:
        return self._figures(self._callback.on_step_end(step))

    def on_train_end(self) -> Metrics:
        return self._figures(self._callback.on_train_end())

    def state(self) -> dict[str, Any]:
        try:
            return dict(json.loads(json.dumps(self._callback.state() or {}, default=_listed)))
        except Exception as error:  # the weights are worth more than this state
            log.warning("The checkpoint lacks the state of %s: %r", self._key, error)
            return {}

    def restore(self, state: dict[str, Any]) -> None:
        self._callback.restore(state)

    def close(self) -> None:
        self._callback.close()

    def _figures(self, returned: Any) -> Metrics:
        said = f"{self._key} returned"
        try:
            figures = {str(name): float(value) for name, value in (returned or {}).items()}
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise ConfigError(f"{said} {returned!r}. Allowed: numbers by name.") from None
        if taken := [name for name in figures if name == "step" or name.startswith("train/")]:
            raise ConfigError(f"{said} {taken[0]}. Allowed: other names than the trainer's.")
        return figures


def check_targets(job: JobConfig) -> None:
    """Nothing is built yet: a callback may open files, or ask for its rank."""
    for key, target in _named(job):
        if isinstance(found := targets.find(target, key), type) and not issubclass(found, Callback):
            raise _not_a_callback(key, found)


def build_callbacks(job: JobConfig) -> list[Callback]:
    callbacks: list[Callback] = []
    for key, target in _named(job):
        if not isinstance(callback := targets.build(target, key), Callback):
            raise _not_a_callback(key, type(callback))
        for name in dir(type(callback)):
            if name.startswith("on_") and not hasattr(Callback, name):
                log.warning("%s has %s, which is no hook. Hooks: %s.", key, name, _HOOKS)
        callbacks.append(UserCallback(key, callback))
    return callbacks


def _named(job: JobConfig) -> Iterator[tuple[str, Any]]:
    return ((f"callbacks.{name}", one) for name, one in job.callbacks.items() if one is not None)


def _listed(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} is not JSON")
    return value.tolist()


def _not_a_callback(key: str, kind: type) -> ConfigError:
    return ConfigError(f"{key} cannot be a {kind.__name__}. Allowed: a megaplug.Callback.")
