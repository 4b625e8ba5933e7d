"""Dataclasses that check their own fields, and the way from plain mappings into them."""

import dataclasses
import difflib
import math
import os
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from megaplug.errors import ConfigError

Target = dict[str, Any]  # a user's class or function under `_target_`, and its arguments
TARGET = "a mapping with a _target_"
Source = str | Target  # of data
Sources = str | Target | list[Source]

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list of texts",
    dict: "a mapping",
}
_OTHER_KINDS: dict[Any, str] = {Target: TARGET, type(None): "null"}
_OTHER_KINDS |= dict.fromkeys((list[str], list[Source]), "a list of those")


@dataclass(frozen=True)
class Constraint:
    """What a field allows beyond its type."""

    choices: tuple[str, ...] = ()
    above: float | None = None
    at_least: float | None = None
    below: float | None = None
    at_most: float | None = None

    def allows(self, value: Any) -> bool:
        return (
            (not self.choices or value in self.choices)
            and (self.above is None or value > self.above)
            and (self.at_least is None or value >= self.at_least)
            and (self.below is None or value < self.below)
            and (self.at_most is None or value <= self.at_most)
        )

    def describe(self, kind: type) -> str:
        if self.choices:
            return "one of " + ", ".join(self.choices)
        bounds = [
            f"{name.replace('_', ' ')} {getattr(self, name)}"
            for name in ("above", "at_least", "below", "at_most")
            if getattr(self, name) is not None
        ]
        return _KINDS[kind] + (", " + " and ".join(bounds) if bounds else "")


def option(default: Any, **rule: Any) -> Any:
    """A dataclass field with a default and a `Constraint`."""
    return dataclasses.field(default=default, metadata={"rule": Constraint(**rule)})


def nearest(key: str, known: Iterable[str]) -> str:
    """The known key that is spelled most like `key`."""
    return difflib.get_close_matches(key, list(known), n=1, cutoff=0.0)[0]


def flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def flat_config(defaults: "Section", saved: Mapping[str, Any]) -> dict[str, Any]:
    """A key that the saving release did not have had its default."""
    return dict(flat(dataclasses.asdict(defaults))) | dict(flat(saved))


@dataclass
class Section:
    """A block of the configuration. Creating one checks every field's type and range.

    Each error message starts with the field's name, so that enclosing sections can prefix theirs.
    """

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            setattr(self, field.name, _checked(field, value))

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        for key in values:
            if key not in known:
                raise ConfigError(
                    f"{key} is not a known key. The nearest is {nearest(str(key), known)}; "
                    f"allowed here: {', '.join(known)}."
                )
        return cls(**values)


Block = TypeVar("Block", bound=Section)


def is_target(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("_target_"), str)


def sources_in(sources: Sources | None) -> list[Source]:
    return [] if sources is None else sources if isinstance(sources, list) else [sources]


def allowed(field: dataclasses.Field[Any]) -> str:
    """A field's values, in words."""
    kind, *others = _kinds(field)
    rule: Constraint = field.metadata.get("rule", Constraint())
    if kind == list[float]:
        return f"a list, each item {rule.describe(float)}"
    words = [rule.describe(typing.get_origin(kind) or kind)]
    return ", or ".join(words + [_OTHER_KINDS[other] for other in others])


def _kinds(field: dataclasses.Field[Any]) -> tuple[Any, ...]:
    return typing.get_args(field.type) if isinstance(field.type, types.UnionType) else (field.type,)


def _checked(field: dataclasses.Field[Any], value: Any) -> Any:
    kind, *others = _kinds(field)
    if (value is None and type(None) in others) or (is_target(value) and Target in others):
        return value
    rule: Constraint = field.metadata.get("rule", Constraint())
    if kind == list[float]:
        items = value if isinstance(value, list | tuple) else [value]
        converted = parts = [_convert(item, float) for item in items]
    elif list[str] in others and isinstance(value, list | tuple) and value:
        converted = parts = [_convert(item, kind) for item in value]
    elif list[Source] in others and isinstance(value, list | tuple) and value:
        converted = parts = [item if is_target(item) else _convert(item, kind) for item in value]
    elif issubclass(kind := typing.get_origin(kind) or kind, Section):
        return section(field.name, kind, value)
    else:
        parts = [converted := _convert(value, kind)]
    if not all(part is not None and rule.allows(part) for part in parts):
        shown = "null" if value is None else repr(value)
        raise ConfigError(f"{field.name} cannot be {shown}. Allowed: {allowed(field)}.")
    return converted


def section(name: str, kind: type[Block], value: Any) -> Block:
    """`value` as that dataclass, if it is one or a mapping of its fields."""
    if isinstance(value, kind):
        return value
    if not isinstance(value, Mapping):
        keys = ", ".join(field.name for field in dataclasses.fields(kind))
        raise ConfigError(f"{name} cannot be {value!r}. Allowed: a mapping of {keys}.")
    try:
        return kind.from_mapping(value)
    except ConfigError as error:
        raise ConfigError(f"{name}.{error}") from None


def _convert(value: Any, kind: type) -> Any:
    """`value` as a `kind`, or None where that would change its meaning."""
    if isinstance(value, bool):
        return value if kind is bool else None
    if isinstance(value, int | float):
        if kind is str:  # a folder named 2024 reaches us as a number
            return str(value) if isinstance(value, int) else None
        exact = math.isfinite(value) and (kind is float or (kind is int and value == int(value)))
        return kind(value) if exact else None
    if kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if kind is list:
        items = [value] if isinstance(value, str) else value
        texts = isinstance(items, list | tuple) and all(isinstance(item, str) for item in items)
        return list(items) if texts else None
    return value if isinstance(value, kind) else None
