"""A whole service in one call: Ray, the shards, and a gRPC router in this process."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from typing import Any, Self
from uuid import uuid4

import psutil
import torch

from moeserve.checkpoint.source import Checkpoint
from moeserve.errors import Error, InvalidRequest
from moeserve.router.service import RouterService
from moeserve.spec.capacity import check_processes, check_total
from moeserve.spec.settings import Settings, ports_from
from moeserve.wire.credentials import Credentials

try:
    import ray  # noqa: F401
except ModuleNotFoundError:
    raise Error("serving needs Ray: pip install 'moeserve[server]'") from None

from moeserve.cluster.devices import with_device
from moeserve.cluster.job import Job, credentials_for, open_checkpoint
from moeserve.cluster.keeper import Keeper
from moeserve.cluster.link import Link
from moeserve.cluster.runtime import connected, will_embed

Progress = Callable[[dict[str, Any]], None]  # is given the status, again and again, until ready


def serve(
    model: str | PathLike[str],
    *,
    token: str | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> "Service":
    """Serve a model's experts, and return once all are loaded and warm.

    The keywords are the fields of `Settings`: `shards`, `tp`, `copies`, `quant`, `port` and so on.
    """
    parsed = Settings.parse({"model": model, **settings})
    return Service(parsed, open_checkpoint(parsed), credentials_for(parsed, token), progress)


class Router:
    """A gRPC router. It listens at once, and answers UNAVAILABLE until it follows a ready pool."""

    def __init__(
        self, settings: Settings, credentials: Credentials, share_port: bool = False
    ) -> None:
        metrics = settings.metrics_port
        self.link = Link()
        self.service = RouterService(
            self.link,
            credentials,
            settings.host,
            settings.port,
            metrics_port=ports_from(metrics) if share_port and metrics else metrics,
            reuse_port=share_port,
        )

    def follow(self, namespace: str) -> None:
        self.link.follow(namespace, self.service.update)

    def stop(self) -> None:
        """Calls under way finish first, and may need news of the shards to do so."""
        self.service.stop()
        self.link.close()


class Service:
    """A running service. Closing it, or the end of the program, ends all that it started."""

    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        credentials: Credentials,
        progress: Progress | None = None,
    ) -> None:
        with ExitStack() as cleanup, ExitStack() as unstarted:
            # First, so that a port in use is found at once and early callers get an answer.
            self._router = Router(settings, credentials)
            unstarted.callback(self._router.stop)
            self.address: str = self._router.service.address
            if embeds := will_embed(settings.ray_address):
                _check_this_machine(settings, checkpoint)
                checkpoint.download()  # here, where its progress bars can be seen
            fingerprint = checkpoint.fingerprint
            cleanup.enter_context(connected(settings.ray_address))
            settings = replace(with_device(settings), name=settings.name or uuid4().hex[:8])
            self._keeper = keeper = Keeper(
                Job(settings, checkpoint, fingerprint, replace(credentials, admin_token=None))
            )
            cleanup.callback(keeper.close)
            cleanup.push(unstarted.pop_all())
            self._router.follow(keeper.namespace())
            self._wait_until_ready(keeper, progress)
            self._cleanup = cleanup.pop_all()
        _open[self] = os.getpid()
        if embeds:
            threading.Thread(target=self._stop_with_ray, name="ray-watch", daemon=True).start()

    def status(self) -> dict[str, Any]:
        return self._router.link.status() | {"ready": self._router.service.ready}

    def wait(self) -> None:
        """Block until another thread closes the service. Raises if it cannot go on."""
        self._keeper.wait()

    def close(self) -> None:
        if _open.get(self) == os.getpid():  # a forked child leaves its parent's alone
            self._cleanup.close()
            _open.pop(self, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stop_with_ray(self) -> None:
        """No shard outlives an embedded Ray, so the router must not go on reporting health."""
        try:
            self._keeper.wait()
        except Error:
            self._router.service.stop(0)

    def _wait_until_ready(self, keeper: Keeper, progress: Progress | None) -> None:
        while True:
            status = keeper.status()
            if progress:
                progress(status)
            if status["ready"] and not status["change"] and self._router.service.ready:
                return
            if status["error"] and (problem := keeper.problem()):
                raise problem
            time.sleep(0.1)


# Dropped, a service would be ended by the garbage collector, in part and at any time.
_open: dict[Service, int] = {}  # with the process that started it


def _close_all() -> None:
    for service in list(_open):
        service.close()


# `atexit` comes too late: before it, Python waits for the threads that hold gRPC's open streams.
threading._register_atexit(_close_all)  # type: ignore[attr-defined]


def _check_this_machine(settings: Settings, checkpoint: Checkpoint) -> None:
    gpus = 0 if settings.device == "cpu" else torch.cuda.device_count()
    if settings.device == "cuda" and not gpus:
        cause = "finds no GPU here" if torch.version.cuda else "is a build without CUDA"
        raise InvalidRequest(
            f"--device is cuda, but torch {torch.__version__} {cause}; mend that, or use cpu"
        )
    if gpus:
        memory = sum(torch.cuda.get_device_properties(gpu).total_memory for gpu in range(gpus))
        check_total(checkpoint.spec, replace(settings, device="cuda"), memory, "GPU memory here")
    else:
        memory = psutil.virtual_memory().available
        check_processes(settings.shards, memory, "free memory here")
        check_total(checkpoint.spec, replace(settings, device="cpu"), memory, "free memory here")
