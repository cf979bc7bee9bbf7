"""Typed access to the values of a model's JSON config."""

import json
import math
from collections.abc import Mapping
from typing import Any, TypeVar

from moeserve.errors import CheckpointError

Config = Mapping[str, Any]
T = TypeVar("T")

_NOUNS = {
    bool: "true or false",
    dict: "an object",
    float: "a number",
    int: "a whole number",
    list: "a list",
    str: "a string",
}


def wrong(key: str, value: object, expected: str) -> CheckpointError:
    shown = json.dumps(value, ensure_ascii=False)
    return CheckpointError(f"the config's {key} is {shown:.80}; it must be {expected}")


def optional(config: Config, key: str, kind: type[T]) -> T | None:
    """The value, or None if it is missing or null."""
    value = config.get(key)
    return None if value is None else _typed(key, value, kind)


def _typed(key: str, value: Any, kind: type[T]) -> T:
    # JSON has one kind of number, so tools that rewrite a file turn 7.0 into 7 and back.
    if kind is float and type(value) is int and abs(value) < 1e300:
        value = float(value)
    elif kind is int and type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not kind:
        raise wrong(key, value, _NOUNS[kind])
    return value


def section(config: Config, key: str) -> Config:
    return optional(config, key, dict) or {}


def items(config: Config, key: str, kind: type[T]) -> list[T]:
    """A list of one kind of value; empty if it is missing."""
    return [_typed(f"{key} entry", value, kind) for value in optional(config, key, list) or []]


def size(config: Config, *keys: str, most: int = 1 << 20) -> int:
    """A required positive number, under any one of its spellings."""
    found = {key: value for key in keys if (value := optional(config, key, int)) is not None}
    if not found:
        raise CheckpointError(f"the config has no {' or '.join(keys)}")
    if len(set(found.values())) > 1:
        raise CheckpointError(f"the config contradicts itself: {json.dumps(found)}")
    key, value = found.popitem()
    if not 1 <= value <= most:
        raise wrong(key, value, f"at least 1 and at most {most}")
    return value


def magnitude(config: Config, key: str) -> float | None:
    """A finite number that is not negative, or None if it is missing."""
    value = optional(config, key, float)
    if value is not None and not 0 <= value < math.inf:
        raise wrong(key, value, "finite, and 0 or more")
    return value
