"""What a pool serves, and the records that its actors exchange."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from uuid import uuid4

from ray.exceptions import RayError

from moeserve.checkpoint.source import Checkpoint
from moeserve.errors import Error, Unavailable
from moeserve.spec.capacity import Device
from moeserve.spec.placement import split_rows
from moeserve.spec.scheme import Layout
from moeserve.spec.settings import Settings
from moeserve.wire.credentials import Credentials
from moeserve.wire.topology import Topology

CONTROLLER = "controller"  # the actor's name in its pool's namespace
MACHINE_LABEL = "moeserve/machine"  # a Ray node label; without it a node's address stands in

# What a running shard cannot change. A service that differs in one of these gets its own pool.
_FIXED = (
    *(
        "mx_scale_rule",
        "tp",
        "copies",
        "device",
        "gpus_per_shard",
        "shard_resource",
        "spare",
        "nixl",
    ),
    *("host", "shard_port", "shard_interface", "shard_metrics_port"),
    *("insecure", "tls_cert", "tls_key", "tls_ca"),
)


@dataclass(frozen=True)
class Job:
    settings: Settings
    checkpoint: Checkpoint
    fingerprint: str
    credentials: Credentials | None = None  # None: each shard reads its own environment

    @cached_property
    def namespace(self) -> str:
        fixed = [self.fingerprint, self.checkpoint.spec]
        fixed += [getattr(self.settings, name) for name in _FIXED]
        secrets = self.credentials and vars(replace(self.credentials, admin_token=None))
        # Names are visible to all of a Ray cluster, so a token goes through a slow hash.
        digest = hashlib.pbkdf2_hmac("sha256", repr(secrets).encode(), repr(fixed).encode(), 50_000)
        return f"moeserve-{self.settings.name or 'pool'}-{digest.hex()[:12]}"


def open_checkpoint(settings: Settings) -> Checkpoint:
    """Reads no weight, and refuses a `tp` that the model cannot take."""
    checkpoint = Checkpoint.open(
        settings.model, settings.revision, settings.quant, settings.mx_scale_rule
    )
    split_rows(checkpoint.spec.intermediate, settings.tp)
    return checkpoint


def credentials_for(settings: Settings, token: str | None = None) -> Credentials:
    return Credentials.from_env(
        token=token,
        cert=settings.tls_cert,
        key=settings.tls_key,
        ca=settings.tls_ca,
        insecure=settings.insecure,
    )


def as_error(error: Exception) -> Error:
    """For a failure that has to reach the user from another process, in one line."""
    if isinstance(error, Error):
        return error
    if isinstance(error, ModuleNotFoundError) and error.name == "triton":
        return Unavailable("GPU shards need Triton: pip install 'moeserve[server]'")
    lines = [line for line in str(error).splitlines() if line.strip()] or [""]
    return Unavailable(f"{type(error).__name__}: {lines[-1 if isinstance(error, RayError) else 0]}")


Experts = Mapping[int, tuple[int, ...]]  # by layer


@dataclass(frozen=True)
class Order:
    """What a shard is to hold. It loads what it lacks and drops the rest."""

    rows: range
    slots: Mapping[Layout, int]
    experts: Experts
    id: str = field(default_factory=lambda: uuid4().hex)


@dataclass(frozen=True)
class Report:
    """A shard's answer to the controller's poll."""

    life: str  # differs after each restart
    pid: int
    device: Device | None  # None while the process starts
    address: str | None  # None until it serves
    taken: str | None  # the id of the last order that it received
    done: str | None  # and of the last that it carried out
    error: Error | None  # why the order that it received failed
    progress: tuple[str, int, int] | None  # stage, done, total
    routed: Mapping[int, Mapping[int, int]]  # tokens since the last report, by layer and expert
    stats: Mapping[str, Any]


@dataclass(frozen=True)
class View:
    """What routers are told."""

    version: str
    topology: Topology
    unheard: frozenset[int]  # shards that a new controller has no news of yet, good or bad
