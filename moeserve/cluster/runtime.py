"""Ray itself: joining a cluster, or running a private one on loopback."""

import logging
import math
import os
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from unittest import mock

import psutil
import ray
from ray._private import ray_constants
from ray._private.node import Node

from moeserve.errors import InvalidRequest, Unavailable
from moeserve.spec.settings import Settings

SHARED_MEMORY = "/dev/shm"
OBJECT_STORE_BYTES = 80 << 20  # about Ray's minimum: only control messages pass through it
_EXIT_S = 3
_RAY_FOLDER = os.path.dirname(ray.__file__) + os.sep
_NO_IDLE_WORKERS = {"enable_worker_prestart": False, "prestart_worker_first_driver": False}
_DEFAULT_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_gcs_rpc_server_reconnect_timeout_s": "86400",  # Ray's 60 s would end a healthy pool
}


class _Session:
    """A process has one connection to Ray, which all its services share."""

    lock = threading.Lock()
    users = 0
    address: str | None = None
    cleanup = ExitStack()


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """With no address: the caller's own Ray if it has started one, or else an embedded one."""
    with _Session.lock:
        if not ray.is_initialized():
            _Session.cleanup.enter_context(_joined(address) if address else _embedded())
            _Session.address = address or "embedded"
        elif address not in (None, "auto", _Session.address, ray.get_runtime_context().gcs_address):
            raise InvalidRequest(
                f"--ray-address is {address}, but this process is connected to another Ray cluster"
            )
        _Session.users += 1
    try:
        yield
    finally:
        with _Session.lock:
            _Session.users -= 1
            if not _Session.users:
                _Session.address = None
                _Session.cleanup.close()


def will_embed(address: str | None) -> bool:
    return _Session.address == "embedded" if ray.is_initialized() else address is None


def with_device(settings: Settings) -> Settings:
    """Settle `auto`. An embedded Ray cannot grow, so what it lacks is refused at once."""
    gpus = ray.cluster_resources().get("GPU", 0)
    if settings.device == "auto":
        settings = replace(settings, device="cuda" if gpus else "cpu")
    if settings.device == "cpu" and settings.gpus_per_shard:
        raise InvalidRequest("--gpus-per-shard needs GPUs, and the shards would run on the CPU")
    if _Session.address == "embedded":
        if settings.device == "cuda" and gpus and not settings.gpus_per_shard:
            # Rounded down, since Ray counts in ten-thousandths and three thirds must fit.
            share = math.floor(1000 / math.ceil(settings.shards / gpus)) / 1000
            settings = replace(settings, gpus_per_shard=share)
        fitting = gpus * (1.0001 // (settings.gpus_per_shard or 1))
        if settings.shard_resource or (settings.device == "cuda" and settings.shards > fitting):
            raise unplaceable(settings)
    return settings


def unplaceable(settings: Settings, waiting: int = 0) -> InvalidRequest:
    each = {"GPU": settings.gpus_per_shard or 1} if settings.device == "cuda" else {}
    each |= {settings.shard_resource: 1} if settings.shard_resource else {}
    total, free = ray.cluster_resources(), ray.available_resources()
    needs = (
        " and ".join(f"{amount:g} {name}" for name, amount in each.items()) or "a node with CPUs"
    )
    has = " and ".join(
        f"{total.get(name, 0):g} {name} ({free.get(name, 0):g} free)" for name in each or ["CPU"]
    )
    waited = f"{waiting} had no place after {settings.placement_timeout:g} s; " if waiting else ""
    return InvalidRequest(
        f"cannot place {settings.shards} shard(s) that need {needs} each: {waited}"
        f"the Ray cluster has {has}; add nodes, or lower --shards or --gpus-per-shard"
    )


def actor_names(namespace: str) -> set[str]:
    """Asks Ray's head, where `ray.get_actor` may answer from a cache."""
    actors = ray.util.list_named_actors(all_namespaces=True)
    return {actor["name"] for actor in actors if actor["namespace"] == namespace}


def check_shared_memory(needed: int = OBJECT_STORE_BYTES, path: str = SHARED_MEMORY) -> None:
    """Ray would put its object store on disk, or crash once the pages are touched."""
    if os.path.isdir(path) and (free := shutil.disk_usage(path).free) < needed:
        raise InvalidRequest(
            f"{path} has {free >> 20} MiB free, and Ray's object store needs {needed >> 20} MiB; "
            "raise it with `docker run --shm-size=1g`, or on Kubernetes mount an emptyDir with "
            "`medium: Memory` there"
        )


@contextmanager
def _joined(address: str) -> Iterator[None]:
    try:
        _init(address)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise Unavailable(f"cannot join the Ray cluster at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def without_api_server() -> AbstractContextManager[object]:
    """Start a head without its dashboard process.

    Even with the dashboard and usage reports off, Ray runs that process, which then asks the cloud
    providers' metadata addresses where it is. No option stops that.
    """
    return mock.patch.object(Node, "start_api_server", lambda *_, **__: None)


@contextmanager
def _embedded() -> Iterator[None]:
    check_shared_memory()
    with ExitStack() as stack:
        # This switch is all that keeps Ray's listeners on loopback. Ray reads it when imported,
        # so it is set both for this process and for those that Ray starts.
        stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        variable = ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR
        if variable not in os.environ:
            stack.callback(os.environ.pop, variable, None)
        os.environ[variable] = "0"
        stack.callback(_shut_down, set(psutil.Process().children()))
        with without_api_server():
            _init(
                "local",
                include_dashboard=False,
                object_store_memory=OBJECT_STORE_BYTES,
                _system_config=_NO_IDLE_WORKERS,
            )
        yield


def _init(address: str, **options: object) -> None:
    for name, value in _DEFAULT_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    finally:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray put its own in the caller's place


def _shut_down(strangers: set[psutil.Process]) -> None:
    """`ray.shutdown` does not wait for workers and agents, and a frozen one never exits."""
    processes = []
    for child in set(psutil.Process().children()) - strangers:
        with suppress(psutil.Error):
            if child.name() in ("raylet", "gcs_server") or _RAY_FOLDER in " ".join(child.cmdline()):
                processes += [child, *child.children(recursive=True)]
    ray.shutdown()
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=_EXIT_S)
