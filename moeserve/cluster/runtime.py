"""Ray itself: joining a cluster, or running a private one on loopback."""

import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import ray
from ray._private import auto_init_hook, ray_constants
from ray.exceptions import RayError

from moeserve.cluster import head
from moeserve.cluster.head import OBJECT_STORE_BYTES
from moeserve.errors import InvalidRequest, Unavailable
from moeserve.wire.address import split

SHARED_MEMORY = "/dev/shm"
LOOPBACK_ENVIRONMENT = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
_CONNECT_S = 10.0
_PROMPT_S = 2.0
_DEFAULT_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # at Ray's 15, any other busy process stalls the shards
    "RAY_gcs_rpc_server_reconnect_timeout_s": "86400",  # Ray's 60 s would end a healthy pool
}


class _Session:
    """A process has one connection to Ray, which all its services share."""

    lock = threading.Lock()
    users = 0
    address: str | None = None
    cleanup = ExitStack()
    head_pid: int | None = None  # of the embedded Ray


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """With no address: the caller's own Ray if it has started one, or else an embedded one."""
    with _Session.lock:
        if not ray.is_initialized():
            if address not in (None, "auto"):
                _check_reachable(str(address))
            _Session.cleanup.enter_context(_joined(address) if address else embedded())
            _Session.address = address or "embedded"
        elif address not in (None, "auto", _Session.address, ray.get_runtime_context().gcs_address):
            raise InvalidRequest(
                f"--ray-address is {address}, but this process is connected to another Ray cluster"
            )
        if not _Session.users:
            # After a `ray.shutdown`, our threads' next call would start a Ray on every interface.
            _Session.cleanup.enter_context(
                mock.patch.object(auto_init_hook, "enable_auto_connect", False)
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


def embedded_is_dead() -> bool:
    """The rest of that Ray dies with its first process, and calls to it block from then on."""
    return (pid := _Session.head_pid) is not None and not head.is_running(pid)


def actor_names(namespace: str) -> set[str]:
    """Asks Ray's head, where `ray.get_actor` may answer from a cache."""
    actors = ray.util.list_named_actors(all_namespaces=True)
    return {actor["name"] for actor in actors if actor["namespace"] == namespace}


def own_node() -> dict[str, Any]:
    """As Ray's head sees it; blocks while the head is away."""
    here = ray.get_runtime_context().get_node_id()
    return next((node for node in ray.nodes() if node["NodeID"] == here), {"Alive": False})


def in_touch() -> bool:
    """Whether another actor's silence can be blamed on it, and not on this node's network.

    A kill sent from behind a partition would wait, and hit a healthy actor once that heals.
    """
    asked = time.monotonic()
    with suppress(RayError, OSError):
        return own_node()["Alive"] and time.monotonic() - asked < _PROMPT_S
    return False


def check_shared_memory(needed: int = OBJECT_STORE_BYTES, path: str = SHARED_MEMORY) -> None:
    """Ray would put its object store on disk, or crash once the pages are touched."""
    if os.path.isdir(path) and (free := shutil.disk_usage(path).free) < needed:
        raise InvalidRequest(
            f"{path} has {free >> 20} MiB free, and Ray's object store needs {needed >> 20} MiB; "
            "raise it with `docker run --shm-size=1g`, or on Kubernetes mount an emptyDir with "
            "`medium: Memory` there"
        )


@contextmanager
def embedded(node: Mapping[str, Any] | None = None, **driver: Any) -> Iterator[None]:
    """Connect to a new Ray on loopback, of which no process is left afterwards.

    Both arguments are options of `ray.init`.
    """
    check_shared_memory()
    # This switch is all that keeps Ray's listeners on loopback, this process's own among them.
    environment = _DEFAULT_ENVIRONMENT | os.environ | LOOPBACK_ENVIRONMENT
    with (
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        subprocess.Popen(
            [sys.executable, "-P", "-m", head.__name__, json.dumps(node or {})],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as process,
    ):
        try:
            assert process.stdout
            _Session.head_pid = process.pid
            started = json.loads(process.stdout.readline() or '{"error": "its process ended"}')
            if "error" in started:
                raise Unavailable(
                    f"the embedded Ray did not start: {started['error']}. It needs a folder with a "
                    "short path (RAY_TMPDIR), and either a writable ~/.ray or RAY_AUTH_TOKEN"
                )
            with _joined(started["address"], **driver):
                yield
        finally:
            _Session.head_pid = None
            head.kill_session(process.pid)


def _check_reachable(address: str) -> None:
    """Ray itself would keep trying for many minutes."""
    try:
        socket.create_connection(split(address), timeout=_CONNECT_S).close()
    except OSError as error:
        raise Unavailable(f"cannot reach the Ray cluster at {address}: {error}") from None


@contextmanager
def _joined(address: str, **options: Any) -> Iterator[None]:
    for name, value in _DEFAULT_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    handler = signal.getsignal(signal.SIGTERM)
    try:
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except (ConnectionError, ValueError, RuntimeError, RayError) as error:
            raise Unavailable(f"cannot join the Ray cluster at {address}: {error}") from None
        finally:
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)  # Ray put its own in the caller's place
        yield
    finally:
        ray.shutdown()
