"""The shards as one router sees them: the latest topology, less those that do not answer."""

import logging
import threading
import time
from collections.abc import Callable

from moeserve.errors import Error
from moeserve.router.dispatch import Routes, Target
from moeserve.router.link import Dialer, name_of
from moeserve.wire.topology import Topology

log = logging.getLogger(__name__)

_PROBE_TIMEOUT = 2.0
_PROBE_PAUSES = (0.02, 0.5)  # seconds, doubling from the first to the last


class Roster:
    def __init__(self, topology: Topology, dialer: Dialer, on_change: Callable[[], None]) -> None:
        self.routes = Routes(topology)  # replaced whole, so calls read it without a lock
        self._dialer, self._on_change = dialer, on_change
        self._down: dict[str, str] = {}  # why, by address
        self._changed = threading.Condition()
        self._closed = False

    def update(self, topology: Topology) -> None:
        with self._changed:
            if topology != self.routes.topology:
                self._publish(topology)

    def suspect(self, target: Target, reason: object) -> None:
        """Route around `target` until it answers a greeting again."""
        with self._changed:
            if target.address in self._down or self._closed:
                return
            self._down[target.address] = f"{name_of(target)}: {reason}"
            self._publish(self.routes.topology)
        log.info("%s is down: %s", name_of(target), reason)
        threading.Thread(target=self._probe, args=(target,), name="probe", daemon=True).start()

    def without(self, address: str) -> Routes:
        with self._changed:
            return Routes(self.routes.topology, {*self._down, address})

    def reasons(self) -> list[str]:
        with self._changed:
            return list(self._down.values())

    def wait(self, routes: Routes, seconds: float) -> None:
        """Until `routes` is out of date, or the time is up."""
        with self._changed:
            self._changed.wait_for(lambda: self.routes is not routes or self._closed, seconds)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _publish(self, topology: Topology) -> None:
        self.routes = Routes(topology, self._down)
        self._on_change()
        self._changed.notify_all()

    def _probe(self, target: Target) -> None:
        pause, longest = _PROBE_PAUSES
        while not self._closed:
            time.sleep(pause)
            pause = min(2 * pause, longest)
            # Another shard, or another slice, may have taken over the address.
            listed = {each.address: each for each in Routes(self.routes.topology).targets}
            if target.address not in listed:
                break
            try:
                self._dialer.dial(listed[target.address], _PROBE_TIMEOUT).close()
                break
            except (OSError, Error) as error:
                self._down[target.address] = f"{name_of(target)}: {error}"
        with self._changed:
            del self._down[target.address]
            self._publish(self.routes.topology)
