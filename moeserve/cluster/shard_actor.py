"""The Ray actor around a `Shard`."""

import logging
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import numpy as np
import psutil
import ray
from ray.exceptions import RayError

from moeserve.cluster.job import (
    CONTROLLER,
    MACHINE_LABEL,
    Experts,
    Job,
    Order,
    Report,
    as_error,
    credentials_for,
)
from moeserve.cluster.runtime import actor_names, own_node
from moeserve.errors import CheckpointError, Error, InvalidRequest
from moeserve.spec.capacity import Device
from moeserve.spec.settings import ports_from
from moeserve.wire.address import interface_address, is_loopback, join, split

if TYPE_CHECKING:  # the controller imports this module, and has no use for torch
    from moeserve.shard.shard import Shard

logger = logging.getLogger(__name__)

_DOWNLOAD_LAYERS = 8  # enough for files to arrive in parallel, few enough to show progress


class ShardActor:
    """Slow work runs on a thread of its own, so that `poll` always answers at once."""

    def __init__(self, job: Job, home: str) -> None:
        """`home` is the address of the controller's node."""
        # Read when torch loads. By default OpenMP's threads spin for about 10 ms after a pass, on
        # cores that the socket thread, the router or a frontend needs.
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
        self._job, self._home = job, home
        self._life = uuid4().hex
        self._device: Device | None = None
        self._shard: Shard | None = None
        self._address: str | None = None
        self._order: Order | None = None
        self._ordered = threading.Event()
        self._done: str | None = None
        self._failure: tuple[Order | None, Error] | None = None
        self._progress: tuple[str, int, int] | None = None
        self._reported: dict[int, Any] = {}
        self._cores = self._sharers = self._threads = 1
        self._polled = time.monotonic()
        threading.Thread(target=self._work, name="orders", daemon=True).start()
        actor = ray.get_runtime_context().current_actor
        threading.Thread(target=self._outlive, args=(actor,), name="lease", daemon=True).start()

    def poll(self, order: Order | None, sharers: int) -> Report:
        """`sharers` counts the pool's shards on this machine."""
        self._polled = time.monotonic()
        self._sharers = sharers
        if order:
            self._order = order
            self._ordered.set()
        shard = self._shard if self._address else None
        if shard:
            self._share_cores()
        failed, error = self._failure or (None, None)
        return Report(
            life=self._life,
            pid=os.getpid(),
            device=self._device,
            address=self._address,
            taken=self._order.id if self._order else None,
            done=self._done,
            error=error if failed is self._order or not self._device else None,
            progress=self._progress,
            routed=self._newly_routed(shard) if shard else {},
            stats=shard.stats() if shard else {},
        )

    def drain(self) -> None:
        if self._shard and self._address:
            self._shard.stop()

    def _work(self) -> None:
        order = None
        while True:
            try:
                self._device = self._device or self._find_device()
                self._ordered.wait()
                self._ordered.clear()
                order = self._order
                assert order
                # An OpenMP team ends with its thread. A second, idle one would slow every pass.
                with ThreadPoolExecutor(1, "order") as thread:
                    thread.submit(self._carry_out, order).result()
                self._done = order.id
            except Exception as error:
                logger.exception("the shard cannot carry out its order")
                self._failure = order, as_error(error)
                if not self._address:
                    return  # the controller restarts it
            finally:
                self._progress = None

    def _find_device(self) -> Device:
        node, settings = own_node(), self._job.settings
        address = node["NodeManagerAddress"]
        if address != self._home and is_loopback(settings.host) and not settings.shard_interface:
            raise InvalidRequest(
                f"Ray placed a shard on {address}, where a router on {self._home} cannot reach "
                f"{settings.host}; use --host 0.0.0.0 or --shard-interface, with a token and TLS"
            )
        import torch

        # Ray's own figures follow a container's limits, which the system's do not.
        self._cores = min(len(psutil.Process().cpu_affinity()), int(node["Resources"]["CPU"]))
        if settings.device == "cuda":
            name, (free, _) = f"cuda:{ray.get_gpu_ids()[0]}", torch.cuda.mem_get_info()
        else:
            name, free = "cpu", min(psutil.virtual_memory().available, node["Resources"]["memory"])
        machine = node["Labels"].get(MACHINE_LABEL, address)
        return Device(address, node["NodeID"], machine, name, int(free))

    def _carry_out(self, order: Order) -> None:
        if self._shard is None:
            self._start(order)
            return
        held = self._shard.experts()
        if surplus := _difference(held, order.experts):  # first, since their slots may be needed
            self._shard.drop(surplus)
        if missing := _difference(order.experts, held):
            self._job.checkpoint.download(missing)
            self._shard.add(missing)

    def _start(self, order: Order) -> None:
        from moeserve.shard.shard import Shard

        settings, checkpoint = self._job.settings, self._job.checkpoint
        if checkpoint.fingerprint != self._job.fingerprint:
            raise CheckpointError(
                f"{settings.model} on this node holds other weights than the pool serves"
            )
        interface = settings.shard_interface
        host = interface_address(interface) if interface else settings.host
        self._share_cores()
        self._shard = Shard(
            checkpoint,
            order.rows,
            order.slots,
            settings.device,
            credentials=self._job.credentials or credentials_for(settings),
            host=_own_host(host, bool(interface)),
            port=ports_from(settings.shard_port),
            metrics_port=settings.shard_metrics_port and ports_from(settings.shard_metrics_port),
            nixl=settings.nixl,
        )
        layers = list(order.experts.items())
        for done in range(0, len(layers), _DOWNLOAD_LAYERS):
            self._note("download", done, len(layers))
            checkpoint.download(dict(layers[done : done + _DOWNLOAD_LAYERS]))
        host, port = split(self._shard.start(order.experts, self._note))
        self._address = join(ray.util.get_node_ip_address() if _is_any(host) else host, port)

    def _note(self, stage: str, done: int, total: int) -> None:
        self._progress = stage, done, total

    def _share_cores(self) -> None:
        """Ray gives an actor one thread, which suits only a GPU's host code."""
        import torch

        threads = max(1, self._cores // self._sharers)
        if self._job.settings.device == "cpu" and threads != self._threads:
            self._threads = threads
            torch.set_num_threads(threads)
            if self._shard:
                self._shard.set_threads(threads)

    def _newly_routed(self, shard: "Shard") -> dict[int, dict[int, int]]:
        before, self._reported = self._reported, {n: c.copy() for n, c in shard.load().items()}
        changes = {layer: now - before.get(layer, 0) for layer, now in self._reported.items()}
        return {
            layer: {int(expert): int(change[expert]) for expert in np.flatnonzero(change)}
            for layer, change in changes.items()
            if change.any()
        }

    def _outlive(self, actor: Any) -> None:
        """Exit once Ray has said for `linger` seconds that the pool has no controller.

        Silence alone proves nothing: Ray's head may be down, and the service alive.
        """
        orphaned = 0
        while orphaned < self._job.settings.linger:
            time.sleep(1)
            try:
                polled = time.monotonic() - self._polled < 1
                alive = polled or CONTROLLER in actor_names(self._job.namespace)
            except (RayError, OSError):
                alive = True
            orphaned = 0 if alive else orphaned + 1
        ray.kill(actor)


def _difference(these: Experts, those: Experts) -> dict[int, list[int]]:
    left = {layer: sorted({*ids} - {*those.get(layer, ())}) for layer, ids in these.items()}
    return {layer: ids for layer, ids in left.items() if ids}


def _own_host(host: str, exact: bool) -> str:
    """The router's `host` may be an address that only the router's machine has."""
    return host if exact or is_loopback(host) or _is_any(host) else ray.util.get_node_ip_address()


def _is_any(host: str) -> bool:
    return host in ("0.0.0.0", "::")
