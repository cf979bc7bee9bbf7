"""One call's sockets and buffers. A thread borrows a lane, so the hot path takes no lock."""

import select
from collections.abc import Callable
from time import monotonic

import numpy as np

from moeserve.errors import Error, Unavailable
from moeserve.router.batch import Batch
from moeserve.router.call import Call
from moeserve.router.dispatch import Dispatch, Routes, Target
from moeserve.router.link import Dialer, Link, name_of
from moeserve.router.payload import Buffer, DevicePayload, HostPayload, Payload

Failures = dict[Target, OSError | Error]
GiveUp = Callable[[Target, float], bool]  # judges a shard that has been silent for some seconds

_READ, _BOTH = select.POLLIN, select.POLLIN | select.POLLOUT
_CHECK = 0.05  # seconds between looks at the deadline, at cancellation and for silence
# A core that sleeps loses its caches, which can double the time of the Python that follows. So
# where answers usually come within this many seconds, the caller polls for them instead.
_SPIN = 0.001


class Lane:
    def __init__(self, dialer: Dialer, frozen_after: float, window_bytes: int = 0) -> None:
        self._dialer, self._frozen_after, self._window_bytes = dialer, frozen_after, window_bytes
        self._links: dict[Target, Link] = {}
        self._host, self._pinned = Buffer(pinned=False), Buffer(pinned=True)
        self._usual_wait = 2 * _SPIN  # seconds
        self.routes: Routes | None = None  # that the links were last checked against

    def keep(self, routes: Routes | None) -> None:
        """Close the links that `routes` has no use for."""
        self.routes = routes
        for target in self._links.keys() - (routes.targets if routes else ()):
            self._links.pop(target).close()

    def connect(self, target: Target, timeout: float) -> OSError | Error | None:
        try:
            self._links[target] = self._dialer.dial(target, timeout, self._window_bytes)
        except (OSError, Error) as error:
            return error
        return None

    def connect_all(self, dispatch: Dispatch, call: Call) -> Failures:
        for part in dispatch.parts:
            if (target := part.target) not in self._links:
                doing = f"connecting to {name_of(target)}"
                if error := self.connect(target, min(call.left(doing), self._frozen_after)):
                    call.left(doing)  # running out of time is not the shard's fault
                    return {target: error}
        return {}

    def run(
        self, batch: Batch, dispatch: Dispatch, fp8: bool, call: Call, give_up: GiveUp
    ) -> Failures:
        """Fill the batch's result, unless a shard fails. `fp8` allows FP8 on the wire.

        If this raises, answers may still be on their way: the lane must not be used again.
        """
        payload: Payload
        if batch.hidden.is_cpu:
            payload = HostPayload(batch, dispatch, self._host)
        else:
            buffer = self._pinned if batch.hidden.is_cuda else self._host
            payload = DevicePayload(batch, dispatch, buffer, fp8)
        if not (failures := self._exchange(batch.layer, dispatch, payload, call, give_up)):
            payload.finish()
        return failures

    def _exchange(
        self, layer: int, dispatch: Dispatch, payload: Payload, call: Call, give_up: GiveUp
    ) -> Failures:
        """One shard's failure does not cut the others short, so that their links stay usable."""
        failures: Failures = {}
        links = self._links
        for target, start, stop, ids, weights in dispatch.parts:
            scales, rows = payload.outgoing(start, stop)
            routing = weights.tobytes() + scales + ids.tobytes()
            try:
                links[target].send(layer, call.caller, stop - start, routing, rows, payload.fp8)
            except OSError as error:
                self._fail(links[target], error, failures)
        landing = payload.prepare()
        expected = {
            links[target]: landing[start:stop]
            for target, start, stop, _, _ in dispatch.parts
            if not failures or target not in failures
        }
        return self._collect(expected, call, give_up, failures)

    def _collect(
        self, expected: dict[Link, np.ndarray], call: Call, give_up: GiveUp, failures: Failures
    ) -> Failures:
        """Finish sending, and land each link's answer in its array."""
        poll, now = select.poll(), monotonic()
        waiting = {link.connection.fd: link for link in expected}
        check_at, began = min(now + _CHECK, call.deadline), now
        spin_until = now + _SPIN if call.spin and self._usual_wait < _SPIN else 0
        for fd, link in waiting.items():
            link.expect(expected[link], now)
            poll.register(fd, _BOTH if link.unsent else _READ)
        while waiting:
            polled = now
            events = self._wait(poll, 0 if now < spin_until else max(check_at - now, 0))
            now = monotonic()
            for fd, _ in events:
                link = waiting[fd]
                sending = bool(link.unsent)
                try:
                    if not link.advance(now):
                        if sending and not link.unsent:
                            poll.modify(fd, _READ)
                        continue
                except (OSError, Error) as error:
                    self._fail(link, error, failures)
                del waiting[fd]
                poll.unregister(fd)
            if waiting and now >= check_at:
                names = ", ".join(name_of(link.target) for link in waiting.values())
                check_at = now + min(_CHECK, call.left(f"waiting for {names}"))
                for fd, link in list(waiting.items()):
                    # Up to the poll's start only: a pause of this process is not the shard's.
                    silent = polled - link.heard
                    if silent > self._frozen_after and give_up(link.target, silent):
                        del waiting[fd]
                        poll.unregister(fd)
                        self._fail(link, TimeoutError(f"silent for {silent:.1f} s"), failures)
        self._usual_wait += (min(now - began, 2 * _SPIN) - self._usual_wait) / 4
        return failures

    def _wait(self, poll: "select.poll", seconds: float) -> list[tuple[int, int]]:
        return poll.poll(seconds * 1000)

    def _fail(self, link: Link, error: OSError | Error, failures: Failures) -> None:
        failures[link.target] = error
        # After "moved" or "overloaded", the next frame starts where it should.
        if not isinstance(error, Unavailable) or link.unsent:
            self._links.pop(link.target, link).close()
