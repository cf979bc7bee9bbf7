"""One call's sockets and buffers. A thread borrows a lane, so the hot path takes no lock."""

import select
from collections.abc import Callable
from time import monotonic

from moeserve.errors import Error, Unavailable
from moeserve.router.call import Call
from moeserve.router.dispatch import Dispatch, Part, Routes, Target
from moeserve.router.link import Dialer, Link, name_of
from moeserve.router.payload import Buffer, Payload
from moeserve.v1.frames_pb2 import KIND_FORWARD, Header
from moeserve.wire import frames

Failures = dict[Target, OSError | Error]

_READ, _BOTH = select.POLLIN, select.POLLIN | select.POLLOUT
_CHECK = 0.05  # seconds between looks at the deadline, at cancellation and for silence


class Lane:
    def __init__(self, dialer: Dialer, frozen_after: float) -> None:
        self._dialer, self._frozen_after = dialer, frozen_after
        self._links: dict[Target, Link] = {}
        self._poll = select.poll()
        self.routes: Routes | None = None  # that the links were last checked against
        self.host, self.pinned = Buffer(pinned=False), Buffer(pinned=True)

    def keep(self, routes: Routes | None) -> None:
        """Close the links that `routes` has no use for."""
        self.routes = routes
        for target in self._links.keys() - (routes.targets if routes else ()):
            self._links.pop(target).close()

    def connect(self, targets: list[Target], call: Call, patient: bool = False) -> Failures:
        for target in targets:
            if target not in self._links:
                left = call.left(f"connecting to {name_of(target)}")
                try:
                    timeout = min(left, self._frozen_after * (4 if patient else 1))
                    self._links[target] = self._dialer.dial(target, timeout)
                except (OSError, Error) as error:
                    call.left(f"connecting to {name_of(target)}")
                    return {target: error}
        return {}

    def exchange(
        self,
        layer: int,
        dispatch: Dispatch,
        payload: Payload,
        call: Call,
        give_up: Callable[[Target, float], bool],
    ) -> Failures:
        """Send every part, then wait for all. `give_up(target, seconds)` judges a silent shard.

        One shard's failure does not cut the others short, so that their links stay usable.
        """
        failures: Failures = {}
        waiting: dict[int, Link] = {}
        try:
            sent = []
            for part in dispatch.parts:
                link = self._links[part.target]
                waiting[link.connection.fd] = link
                try:
                    self._send(link, layer, part, payload, call.caller)
                    sent.append((link, part))
                except OSError as error:
                    self._fail(link, error, waiting, failures)
            landing, now = payload.prepare(), monotonic()
            for link, part in sent:
                link.expect(landing[part.start : part.stop], now)
                self._poll.register(link.connection.fd, _BOTH if link.unsent else _READ)
            self._wait(waiting, failures, call, give_up, now)
        finally:
            for link in list(waiting.values()):  # closing is what tells a shard to drop the work
                self._fail(link, ConnectionAbortedError(), waiting, {})
        return failures

    def _send(self, link: Link, layer: int, part: Part, payload: Payload, caller: int) -> None:
        scales, rows = payload.outgoing(part)
        routing = b"".join((part.weights.tobytes(), scales, part.ids.tobytes()))
        padded = len(routing) + -len(routing) % frames.ALIGNMENT
        header = Header(
            kind=KIND_FORWARD,
            size=padded + rows.nbytes,
            layer=layer,
            tokens=len(rows),
            fp8=payload.fp8,
            caller=caller,
        )
        link.send(frames.pack(header) + routing.ljust(padded, b"\0"), rows)

    def _wait(
        self,
        waiting: dict[int, Link],
        failures: Failures,
        call: Call,
        give_up: Callable[[Target, float], bool],
        now: float,
    ) -> None:
        poll, check_at = self._poll, min(now + _CHECK, call.deadline)
        while waiting:
            polled = now
            events = poll.poll(max(check_at - now, 0) * 1000)
            now = monotonic()
            for fd, _ in events:
                link = waiting[fd]
                sending = bool(link.unsent)
                try:
                    if link.advance(now):
                        del waiting[fd]
                        poll.unregister(fd)
                    elif sending and not link.unsent:
                        poll.modify(fd, _READ)
                except (OSError, Error) as error:
                    self._fail(link, error, waiting, failures)
            if waiting and now >= check_at:
                call.left(f"waiting for {', '.join(name_of(x.target) for x in waiting.values())}")
                check_at = min(now + _CHECK, call.deadline)
                for link in list(waiting.values()):
                    # Up to the poll's start only: a pause of this process is not the shard's.
                    silent = polled - link.heard
                    if silent > self._frozen_after and give_up(link.target, silent):
                        frozen = TimeoutError(f"silent for {silent:.1f} s")
                        self._fail(link, frozen, waiting, failures)

    def _fail(
        self, link: Link, error: OSError | Error, waiting: dict[int, Link], failures: Failures
    ) -> None:
        failures[link.target] = error
        fd = link.connection.fd
        del waiting[fd]
        self._poll.register(fd)  # so that there is something to remove
        self._poll.unregister(fd)
        if not (isinstance(error, Unavailable) and not link.unsent):
            self._links.pop(link.target).close()
