"""A router's connection to its pool's controller."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from moeserve.cluster.controller import WATCH_S
from moeserve.cluster.job import CONTROLLER, View
from moeserve.errors import Error, Unavailable
from moeserve.wire.topology import Topology

logger = logging.getLogger(__name__)

ANSWER_S = 5.0  # a controller that takes longer is treated as away
_STATUS_S = 2.0
_RETRY_S = 0.2


def call(actor: Any, method: str, *args: Any, timeout: float | None = ANSWER_S) -> Any:
    """Raises the actor's own `Error` as it is, and `Unavailable` if there is no answer."""
    if actor is None:
        raise Unavailable("the pool's controller is not running")
    try:
        return ray.get(getattr(actor, method).remote(*args), timeout=timeout)
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, Error):
            raise error.cause from None
        reason = repr(error.cause) if isinstance(error, RayTaskError) else type(error).__name__
        raise Unavailable(f"the pool's controller did not answer: {reason}") from error


class Link:
    """Passes each new topology on. While the controller is away, the last one stays in force."""

    def __init__(self) -> None:
        self.refusal: str | None = None  # new settings that were not applied; shown as the error
        self._controller: Any = None
        self._status: dict[str, Any] = {"ready": False, "shards": []}
        self._endpoints: dict[int, str] = {}
        self._down: set[int] = set()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def follow(self, namespace: str, update: Callable[[Topology], None]) -> None:
        self._thread = threading.Thread(
            target=self._follow, args=(namespace, update), name="link", daemon=True
        )
        self._thread.start()

    def status(self) -> dict[str, Any]:
        try:
            status = self._status = call(self._controller, "status", timeout=_STATUS_S)
        except Unavailable:
            status = self._status | {"controller": {"pid": None, "state": "unreachable"}}
        return status | {"error": self.refusal} if self.refusal else status

    def scale(self, shards: int) -> dict[str, Any]:
        return call(self._controller, "scale", shards, timeout=None)

    def rebalance(self) -> dict[str, Any]:
        return call(self._controller, "rebalance", timeout=None)

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join(WATCH_S + ANSWER_S)
        self._controller = None  # a call after Ray's end would start another

    def _follow(self, namespace: str, update: Callable[[Topology], None]) -> None:
        version = None
        while not self._closed.is_set():
            try:
                self._controller = self._controller or ray.get_actor(CONTROLLER, namespace)
                view = call(self._controller, "watch", version, timeout=WATCH_S + ANSWER_S)
            except (Unavailable, ValueError, RayError, OSError):
                self._controller = None
                self._closed.wait(_RETRY_S)
                continue
            if view:
                version = view.version
                if view.topology.placement.shards:
                    update(self._complete(view))
                self.status()  # kept for when the controller is away

    def _complete(self, view: View) -> Topology:
        known = {shard: at for shard, at in self._endpoints.items() if shard in view.unheard}
        before, self._endpoints = self._endpoints, known | dict(view.topology.endpoints)
        placed = {plan.shard for plan in view.topology.placement.shards}
        down = (self._down | before.keys()) & (placed - self._endpoints.keys())
        for shard in sorted(down ^ (self._down & placed)):
            logger.warning("shard %d is %s", shard, "down" if shard in down else "back")
        self._down = down
        return replace(view.topology, endpoints=self._endpoints)
