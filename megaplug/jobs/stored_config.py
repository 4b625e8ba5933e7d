"""A job's config as a run stores it, and how a later job differs from a stored one."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from megaplug.base.redaction import HIDDEN, KeyPath, redacted_config, withheld
from megaplug.config import JobConfig
from megaplug.config.checking import flat_config


def config_to_store(job: JobConfig) -> dict[str, Any]:
    """The config without secrets, and with what comes from the environment unresolved."""
    config = dataclasses.asdict(job)
    for path, unresolved in withheld.unresolved.items():
        if place := _place(config, path):
            _block(config, place)[place[-1]] = unresolved
    hidden: dict[str, Any] = redacted_config(config)
    return hidden


def environment_digests(job: JobConfig) -> dict[str, str | None]:
    """By key, what shows that a value from the environment has changed, such as a learning rate.

    A digest can be matched against guesses, so the arguments of a user's own code get none.
    """
    config = redacted_config(dataclasses.asdict(job))
    values = flat_config(JobConfig(), config)
    digests: dict[str, str | None] = {}
    for place in filter(None, (_place(config, path) for path in withheld.unresolved)):
        has_code = len(place) > 2 or "_target_" in str(_block(config, place)[place[-1]])
        is_users = place[0] == "callbacks" or (place[0] == "data" and has_code)
        key = ".".join(place)
        digests[key] = None if is_users else _digest(values, key)
    return digests


def changes(record: Mapping[str, Any], job: JobConfig) -> dict[str, tuple[Any, Any]]:
    """By key, the value in a `run.json` or a checkpoint's manifest, and the job's other one."""
    configs = record.get("config", {}), dataclasses.asdict(job)
    before, now = (flat_config(JobConfig(), redacted_config(config)) for config in configs)
    digests = record.get("environment", {})
    same = [key for key, digest in digests.items() if digest in (None, _digest(now, key))]
    return {
        key: (before.get(key), now.get(key))
        for key in sorted(before.keys() | now.keys())
        if before.get(key) not in (now.get(key), HIDDEN)
        and not any(_is_under(key, block) for block in same)
    }


def _place(config: dict[str, Any], path: KeyPath) -> KeyPath | None:
    """Where the dataclasses have put a key, unless they have dropped it."""
    places = [path, ("model", "extra", *path[1:])] if path[0] == "model" else [path]
    return next((place for place in places if place[-1] in _block(config, place)), None)


def _block(config: dict[str, Any], path: KeyPath) -> dict[str, Any]:
    for key in path[:-1]:
        config = config.get(key, {})
    return config


def _digest(values: Mapping[str, Any], block: str) -> str:
    inside = {key: value for key, value in values.items() if _is_under(key, block)}
    return hashlib.sha256(json.dumps(inside, sort_keys=True, default=str).encode()).hexdigest()


def _is_under(key: str, block: str) -> bool:
    return key == block or key.startswith(f"{block}.")
