"""What a service is asked to be. Secrets are not settings: they come from the environment."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self, get_args

from moeserve.errors import InvalidRequest
from moeserve.spec.scheme import Format

DEVICES = ("auto", "cpu", "cuda")
QUANTS = ("auto", *Format)
MAX_SHARDS = 1024
PORT_RANGE = 64  # shards on one node take the first free ports from `shard_port` on

_LAST_PORT = 65535
_RANGES = {
    "shards": (1, MAX_SHARDS),
    "tp": (1, MAX_SHARDS),
    "copies": (1, MAX_SHARDS),
    "port": (0, _LAST_PORT),
    "metrics_port": (0, _LAST_PORT),
    "shard_port": (0, _LAST_PORT + 1 - PORT_RANGE),
    "shard_metrics_port": (0, _LAST_PORT + 1 - PORT_RANGE),
    "gpus_per_shard": (0.001, 1),
    "spare": (0, MAX_SHARDS),
    "rebalance_every": (1, math.inf),
    "placement_timeout": (1, math.inf),
    "frozen_after": (2, math.inf),
    "linger": (2, math.inf),
}


@dataclass(frozen=True)
class Settings:
    """Times are in seconds."""

    model: str
    revision: str | None = None
    quant: str = "auto"
    mx_scale_rule: str = "rceil"

    shards: int = 1
    tp: int = 1
    copies: int = 1
    device: str = "auto"
    gpus_per_shard: float | None = None  # None: a whole one, unless an embedded Ray has too few
    shard_resource: str | None = None  # a custom Ray resource, of which each shard takes one
    spare: float | None = None  # extra slots, as a fraction; None: whatever the device has room for

    host: str = "127.0.0.1"
    port: int = 50051
    shard_port: int = 0
    shard_interface: str | None = None  # shards listen on its address, not on `host`
    nixl: bool = False
    metrics_port: int | None = None
    shard_metrics_port: int | None = None
    insecure: bool = False
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_ca: str | None = None

    ray_address: str | None = None
    name: str | None = None  # services with one name and the same weights share their shards
    rebalance_every: float | None = None
    placement_timeout: float = 60.0  # how long Ray may take to find room for a shard
    frozen_after: float = 15.0  # a shard that is silent for this long is replaced
    linger: float = 30.0  # how long shards wait for a controller before they exit

    def __post_init__(self) -> None:
        for field in fields(self):
            value = _typed(field.name, field.type, getattr(self, field.name))
            object.__setattr__(self, field.name, value)
            if value is not None and field.name in _RANGES:
                _check_range(field.name, value)
        _check_choice("device", self.device, DEVICES)
        _check_choice("quant", self.quant, QUANTS)
        check_shard_count(self.shards, self.tp, self.copies)
        if self.name is not None and not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", self.name):
            raise InvalidRequest(
                f"--name {self.name!r} must be up to 100 letters, digits, '.', '_' or '-'"
            )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """From keywords, YAML or a command line, where numbers may come as text."""
        names = [field.name for field in fields(cls)]
        if unknown := sorted(map(str, values.keys() - set(names))):
            raise InvalidRequest(
                f"unknown setting {', '.join(unknown)}; the settings are {', '.join(names)}"
            )
        if "model" not in values:
            raise InvalidRequest("the setting model is missing; give a folder or a model's name")
        if "shards" not in values:  # the fewest that can work; `__post_init__` checks the factors
            tp, copies = (_typed(name, int, values.get(name, 1)) for name in ("tp", "copies"))
            values = {**values, "shards": min(max(1, tp * copies), MAX_SHARDS)}
        return cls(**values)


def check_shard_count(shards: int, tp: int, copies: int) -> None:
    _check_range("shards", shards)
    if shards % tp or shards < tp * copies:
        usable = ", ".join(str(tp * n) for n in range(copies, copies + 3))
        raise InvalidRequest(
            f"--shards {shards} cannot hold --tp {tp} slices with --copies {copies}; "
            f"use --shards {usable}, ..."
        )


def ports_from(first: int) -> int | range:
    """The ports that processes on one node choose among; 0 lets the system choose."""
    return range(first, min(first + PORT_RANGE, _LAST_PORT + 1)) if first else 0


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _check_range(name: str, value: float) -> None:
    low, high = _RANGES[name]
    if not low <= value <= high:
        wanted = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InvalidRequest(f"{_flag(name)} is {value}; it must be {wanted}")


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InvalidRequest(f"{_flag(name)} is {value!r}; use one of {', '.join(choices)}")


def _typed(name: str, annotation: Any, value: Any) -> Any:
    kind, *optional = get_args(annotation) or (annotation,)
    if (type(value) is kind and value != "") or (value is None and optional):
        return value
    if kind is str and isinstance(value, os.PathLike | Format):
        return str(value)
    if kind is bool and isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    if kind in (int, float) and type(value) in (str, int):
        try:
            return kind(value)
        except ValueError:
            pass
    wanted = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}[kind]
    raise InvalidRequest(f"{_flag(name)} is {value!r}; it must be {wanted}")
