"""One call's sockets and buffers. A thread borrows a lane, so the hot path takes no lock."""

import os
import select
from collections.abc import Callable
from time import monotonic

from moeserve.errors import Error, Unavailable
from moeserve.router.batch import Batch
from moeserve.router.call import Call
from moeserve.router.dispatch import Dispatch, Routes, Target
from moeserve.router.link import Dialer, Link, name_of
from moeserve.router.payload import Buffer, DevicePayload, HostPayload, Payload, Seats
from moeserve.wire.frames import HEARTBEAT

Failures = dict[Target, OSError | Error]
GiveUp = Callable[[Batch, Target, float], bool]  # judges a shard that is silent for some seconds

_READ, _BOTH = select.POLLIN, select.POLLIN | select.POLLOUT
_CHECK = 0.05  # seconds between looks at the deadline, at cancellation and for silence
_NEXT_BEAT = 1.5 * HEARTBEAT  # while a shard is heard, its heartbeats are the occasions to look
# A core that sleeps loses its caches, which can double the time of the Python that follows. So
# where answers usually come within this many seconds, the caller polls for them instead.
_SPIN = 0.001


class Lane:
    def __init__(self, dialer: Dialer, frozen_after: float, give_up: GiveUp, seats: Seats) -> None:
        self._dialer, self._frozen_after, self._give_up = dialer, frozen_after, give_up
        self._links: dict[int, Link] = {}  # by seat
        self.seats, self._buffer = seats, Buffer()
        self._usual_wait = 2 * _SPIN  # seconds
        self.routes: Routes | None = None  # that the links were last checked against

    def keep(self, routes: Routes | None) -> None:
        """Close the links that `routes` has no use for."""
        self.routes, wanted = routes, set(routes.targets if routes else ())
        for link in list(self._links.values()):
            if link.target not in wanted:
                self._drop(link)

    def connect(self, target: Target, timeout: float) -> OSError | Error | None:
        seat = target.seat
        try:
            self._links[seat] = self._dialer.dial(target, timeout, self.seats.memory[seat])
        except (OSError, Error) as error:
            return error
        return None

    def connect_all(self, dispatch: Dispatch, call: Call) -> Failures:
        for part in dispatch.parts:
            if (target := part.target).seat not in self._links:
                doing = f"connecting to {name_of(target)}"
                if error := self.connect(target, min(call.left(doing), self._frozen_after)):
                    call.left(doing)  # running out of time is not the shard's fault
                    return {target: error}
        return {}

    def run(self, batch: Batch, dispatch: Dispatch, fp8: bool, call: Call) -> Failures:
        """Fill the batch's result, unless a shard fails. `fp8` allows FP8 on the wire.

        If this raises, answers may still be on their way: the lane must not be used again.
        """
        payload: Payload
        if batch.hidden.is_cpu:
            payload = HostPayload(batch, dispatch, self.seats)
        else:
            payload = DevicePayload(batch, dispatch, self._buffer, fp8)
        if not (failures := self._exchange(batch, dispatch, payload, call)):
            payload.finish()
        return failures

    def _exchange(self, batch: Batch, dispatch: Dispatch, payload: Payload, call: Call) -> Failures:
        """One shard's failure does not cut the others short, so that their links stay usable."""
        failures: Failures = {}
        links = []
        for part in dispatch.parts:
            links.append(link := self._links[part.target.seat])
            scales, rows = payload.outgoing(part)
            routing, tokens = part.weights + scales + part.ids, part.stop - part.start
            try:
                link.send(batch.layer, call.caller, tokens, routing, rows, payload.fp8)
            except OSError as error:
                self._fail(link, error, failures)
        return self._collect(links, payload.prepare(), batch, call, failures)

    def _collect(
        self,
        links: list[Link],
        results: list[memoryview],
        batch: Batch,
        call: Call,
        failures: Failures,
    ) -> Failures:
        """Finish sending, and land each link's answer in its place among `results`."""
        poll, now, waiting = select.poll(), monotonic(), {}
        began = now
        check_at = wake_at = min(now + _NEXT_BEAT, call.deadline)
        spin_until = now + _SPIN if call.spin and self._usual_wait < _SPIN else 0
        for link, result in zip(links, results, strict=True):
            if not failures or link.target not in failures:
                waiting[fd := link.connection.fd] = link
                link.expect(result, now)
                poll.register(fd, _BOTH if link.unsent else _READ)
        while waiting:
            polled = now
            events = self._wait(poll, 0 if now < spin_until else max(wake_at - now, 0))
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
                left = call.left(f"waiting for {names}")
                check_at = now + min(_CHECK, left)
                wake_at = now + min(_NEXT_BEAT if events else _CHECK, left)
                for fd, link in list(waiting.items()):
                    # Up to the poll's start only: a pause of this process is not the shard's.
                    silent = polled - link.heard
                    if silent > self._frozen_after and self._give_up(batch, link.target, silent):
                        del waiting[fd]
                        poll.unregister(fd)
                        self._fail(link, TimeoutError(f"silent for {silent:.1f} s"), failures)
        self._usual_wait += (min(now - began, 2 * _SPIN) - self._usual_wait) / 4
        return failures

    def _wait(self, poll: "select.poll", seconds: float) -> list[tuple[int, int]]:
        if not (events := poll.poll(seconds * 1000)):
            os.sched_yield()  # the shard may be waiting for this very core
        return events

    def _fail(self, link: Link, error: OSError | Error, failures: Failures) -> None:
        failures[link.target] = error
        # After "moved" or "overloaded", the next frame starts where it should.
        if not isinstance(error, Unavailable) or link.unsent:
            self._drop(link)

    def _drop(self, link: Link) -> None:
        self._links.pop(link.target.seat, link).close()
