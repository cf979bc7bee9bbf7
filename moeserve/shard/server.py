"""A shard's one thread: sockets in, passes through the executor, replies out."""

import contextlib
import logging
import os
import selectors
import socket
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from math import inf
from time import monotonic, sleep
from typing import Any
from weakref import WeakSet

import numpy as np

from moeserve.errors import Error, Overloaded, Unavailable
from moeserve.metrics import ShardMetrics
from moeserve.shard.executor import Executor
from moeserve.shard.holdings import Holdings
from moeserve.shard.request import Request
from moeserve.shard.scheduler import Scheduler
from moeserve.shard.session import Session
from moeserve.spec.model import ModelSpec
from moeserve.v1.frames_pb2 import Hello, Kind
from moeserve.wire.arena import Arena
from moeserve.wire.connection import Connection
from moeserve.wire.credentials import Credentials
from moeserve.wire.frames import HEARTBEAT
from moeserve.wire.nixl import Nixl
from moeserve.wire.status import refusal_of
from moeserve.wire.window import Window, unpin_unused

log = logging.getLogger(__name__)

_SPIN = 0.001  # seconds; a sleep cannot be shorter
_GPU_SUSPECT = 0.3  # a pass that takes this long on a GPU hangs: let callers fail over


@dataclass(frozen=True)
class Limits:
    queue_bytes: int = 256 << 20
    connections: int = 1024
    strangers: int = 256  # connections that have not authenticated; the oldest makes room
    windows: int = 128  # connections with shared memory; further ones use their sockets
    desks: int = 256  # connections with memory of their own; further ones use the queue's
    greeting: float = 5.0  # seconds to authenticate in
    stall: float = 30.0  # seconds without a byte in the middle of a frame, either way
    gpu_pass: float = 20.0  # seconds, after which the device counts as lost


class Waker:
    """Wakes the loop from any thread."""

    def __init__(self) -> None:
        self.reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)

    def __call__(self) -> None:
        with contextlib.suppress(OSError):  # full means awake; closed means stopped
            self._writer.send(b"\0")

    def close(self) -> None:
        self.reader.close()
        self._writer.close()


class Server:
    def __init__(
        self,
        spec: ModelSpec,
        fingerprint: str,
        rows: range,
        credentials: Credentials,
        limits: Limits,
        holdings: Holdings,
        arena: Arena,
        nixl: Nixl | None,
        executor: Executor,
        waker: Waker,
        metrics: ShardMetrics,
    ) -> None:
        self.spec, self.fingerprint, self.rows = spec, fingerprint, rows
        self.credentials, self.holdings = credentials, holdings
        self._limits, self._executor, self._waker = limits, executor, waker
        self._arena, self.nixl, self._metrics = arena, nixl, metrics
        self.memory = arena.memory.numpy().data
        self.scheduler = Scheduler(spec.layers)
        self.members: set[Session] = set()
        self.busy: set[Session] = set()  # in a greeting or a request: the timer watches these
        self.open: dict[Request, Session | None] = {}  # queued or running; None if cancelled
        self.passes = self.requests = self.tokens = 0
        self.compute_seconds = 0.0
        self._strangers: dict[Session, None] = {}  # oldest first
        self._windows: WeakSet[Window] = WeakSet()
        self._desks: WeakSet[Window] = WeakSet()
        self._running: list[Request] = []
        self._replies: deque[Session] = deque()
        self._unrecorded: deque[tuple[list[Request], float, float]] = deque()
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._launched = self._awake_until = self._next_tick = 0.0
        self._stop_at = inf
        self._tls = credentials.server_context()
        self._selector = selectors.DefaultSelector()
        self._queue_seconds = metrics.seconds.labels("queue")
        self._compute_seconds = metrics.seconds.labels("compute")

    def between_passes(self, function: Callable[[], Any]) -> Future[Any]:
        """Have the loop run `function` while the device is free. From any thread."""
        future: Future[Any] = Future()
        self._calls.append((function, future))
        self._waker()
        return future

    def stop(self, grace: float) -> None:
        """Refuse new requests, and end once the others are answered. From any thread."""
        self._stop_at = monotonic() + grace
        self._waker()

    def run(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)
        self._selector.register(self._waker.reader, selectors.EVENT_READ)
        try:
            self._executor.attach()
            while self._stop_at == inf or (
                self.busy & self.members and monotonic() < self._stop_at
            ):
                self._step(listener)
        finally:
            listener.close()
            for session in [*self._strangers, *self.members]:
                self._close(session)
            self._selector.close()

    def _step(self, listener: socket.socket) -> None:
        bulk, ready = None, self._selector.select(self._timeout())
        # Metrics wait for a moment with nothing else to do, and are never left to pile up.
        if len(self._unrecorded) > (2 if ready or self._replies else 0):
            self._record(*self._unrecorded.popleft())
        elif not (ready or self._replies or self._running):
            os.sched_yield()  # a caller may be waiting for this very core
        for key, _ in ready:
            session = key.data
            if session is None:
                if key.fileobj is listener:
                    self._accept(listener)
                else:
                    self._waker.reader.recv(4096)
            elif session.bulk and not session.submitted:
                if bulk is None or session.started < bulk.started:
                    bulk = session
            else:
                self._resume(session)
                if self._running:
                    self._turn()
        self._turn()
        # While the device waits, reading requests comes before sending further replies.
        while self._replies:
            self._resume(self._replies.popleft())
            if not self._running:
                break
            self._turn()
        if bulk and not self._replies:
            self._resume(bulk)
            self._turn()
        if self.busy and (now := monotonic()) >= self._next_tick:
            self._tick(now)

    def _timeout(self) -> float | None:
        if self._replies or self._unrecorded or (self._running and self._executor.polled):
            return 0
        now = monotonic()
        wake_at = min(self._next_tick if self.busy else inf, self._stop_at)
        if not self._running:
            wake_at = min(wake_at, self.scheduler.wake_at)
        if now < self._awake_until or wake_at - now < _SPIN:
            return 0
        return None if wake_at == inf else wake_at - now - _SPIN / 2

    def _turn(self) -> None:
        """Collect the running pass if it is done, and start the next one before replying."""
        if batch := self._running:
            if not self._executor.done():
                if self._executor.polled and monotonic() > self._launched + self._limits.gpu_pass:
                    raise Unavailable(f"a pass took the GPU over {self._limits.gpu_pass:g} s")
                return
            now, self._running = monotonic(), []
            self.scheduler.finished(batch, self._launched, now)
            if batch[0].step:  # it has more passes to take
                if self.open[batch[0]]:
                    batch = []
                else:
                    self.scheduler.cancel(batch[0])
            self._unrecorded.append((batch, self._launched, now))
            self._awake_until = now + self._executor.awake
            for request in batch:
                request.done = True
                if session := self.open.pop(request):
                    session.submitted, session.moved = False, now
                    self._replies.append(session)
                else:
                    self._free(request)
        unpin_unused()
        while self._calls:
            function, future = self._calls.popleft()
            future.set_result(function())
        if (now := monotonic()) >= self.scheduler.wake_at and (batch := self.scheduler.take(now)):
            self._running, self._launched = batch, now
            self._executor.launch(batch)

    def _resume(self, session: Session) -> None:
        try:
            events = next(session.steps)
        except (StopIteration, OSError):
            self._close(session)
            return
        if events != session.events:
            session.events = events
            self._selector.modify(session.connection.fd, events, session)

    def _accept(self, listener: socket.socket) -> None:
        if len(self._strangers) >= self._limits.strangers:
            self._close(next(iter(self._strangers)))
        try:
            sock, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # out of file descriptors, and the listener stays readable
            log.warning("cannot accept a connection: %s", error)
            sleep(0.01)
            return
        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if self._tls:
                sock = self._tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
            session = Session(self, sock)
        except OSError:  # it has gone already
            sock.close()
            return
        self._strangers[session] = None
        self.busy.add(session)
        self._selector.register(sock, session.events, session)

    def _close(self, session: Session) -> None:
        if session not in self.members and session not in self._strangers:
            return
        self.members.discard(session)
        self.busy.discard(session)
        self._strangers.pop(session, None)
        self._selector.unregister(session.connection.fd)
        session.close()
        if (request := session.request) is None:
            return
        self._metrics.dropped.labels("cancelled").inc()
        if request in self._running:  # the device still writes to its memory
            self.open[request] = None
            return
        if session.submitted:
            self.scheduler.cancel(request)
            del self.open[request]
        self._free(request)

    def _tick(self, now: float) -> None:
        self._next_tick = now + HEARTBEAT
        hung = self._hung(now)
        for session in list(self.busy):
            if session in self._strangers:
                alive = now < session.started + self._limits.greeting
            else:
                alive = session.submitted or now < session.moved + self._limits.stall
            if alive and session.owed and not hung and now > session.started + HEARTBEAT / 2:
                try:
                    alive = session.heartbeat()
                except OSError:
                    alive = False
            if not alive:
                self._close(session)

    def _hung(self, now: float) -> bool:
        return bool(self._running) and self._executor.polled and now > self._launched + _GPU_SUSPECT

    def _record(self, batch: list[Request], started: float, ended: float) -> None:
        self.passes += 1
        self.compute_seconds += ended - started
        self._compute_seconds.observe(ended - started)
        if batch:
            tokens = sum([request.tokens for request in batch])
            self.requests += len(batch)
            self.tokens += tokens
            self._queue_seconds.observe(started - batch[0].arrived)
            self._metrics.batch_tokens.observe(tokens)
            self._metrics.batch_requests.observe(len(batch))

    # What sessions ask of the server.

    def admit(self, session: Session) -> None:
        if self._stop_at != inf or self._hung(monotonic()):
            raise Unavailable("the shard is stopping, or its device does not respond")
        if len(self.members) >= self._limits.connections:
            raise Overloaded(f"the shard is at its limit of {self._limits.connections} connections")
        del self._strangers[session]
        self.members.add(session)

    def open_window(self, hello: Hello) -> Window | None:
        if hello.window_name and len(self._windows) < self._limits.windows:
            try:
                self._windows.add(window := Window.open(hello, self._arena.pinned))
                return window
            except OSError as error:  # such as another user's, or another container's
                log.debug("a caller's rows will go through its socket: %s", error)
        return None

    def move(self, session: Session, sock: socket.socket) -> None:
        self._selector.register(sock, session.events, session)
        self._selector.unregister(session.connection.fd)
        session.connection.close()
        session.connection = Connection(sock)

    def open_desk(self, size: int) -> Window | None:
        if sys.platform == "linux" and len(self._desks) < self._limits.desks:
            try:
                self._desks.add(desk := Window.private(size, self._arena.pinned))
                return desk
            except OSError as error:
                log.debug("a caller's requests will go through the queue's memory: %s", error)
        return None

    def reserve(self, session: Session, request: Request) -> None:
        """Memory for its body and, unless it has a `home` for them already, for its rows."""
        result = request.tokens * self.spec.hidden * 2
        request.held = request.body.hidden + (0 if request.home else result)
        request.offset = self._arena.take(request.held)
        if not request.home:
            request.home, request.rows = self._arena, request.offset + request.body.hidden
        elif self.nixl and request.home is self.nixl.arena:
            try:
                request.rows = self.nixl.take(result)
            except Overloaded:
                self._arena.free(request.offset, request.held)
                raise
        session.request = request

    def submit(self, session: Session, request: Request, ids: bytes) -> None:
        if self._stop_at != inf:
            raise Unavailable("the shard is stopping")
        self.holdings.check(request.layer, np.frombuffer(ids, np.uint16))
        request.arrived = monotonic()
        self.scheduler.add(request)
        self.open[request], session.submitted = session, True

    def release(self, session: Session) -> None:
        if session.request:
            self._free(session.request)
            session.request = None

    def count_refusal(self, error: Error) -> None:
        cause = Kind.Name(refusal_of(error)).removeprefix("KIND_").lower()
        self._metrics.dropped.labels(cause).inc()

    def _free(self, request: Request) -> None:
        if request.desk:
            return
        self._arena.free(request.offset, request.held)
        if self.nixl and request.home is self.nixl.arena:
            self.nixl.free(request.rows, request.tokens * self.spec.hidden * 2)
