"""One connection to a shard, from its greeting to its last reply.

The conversation is a generator. It yields whenever it must wait for its socket or for a pass, and
the shard's loop resumes it, so it reads as straight code and needs no thread.

Small requests are read straight onto the connection's desk: pinned memory that no other connection
ever uses. So the socket can send a reply's pages without copying them, since only the caller's next
frame overwrites them. Large requests take room in the shard's arena.
"""

import socket
import ssl
from collections.abc import Generator
from selectors import EVENT_READ, EVENT_WRITE
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from moeserve.errors import Error, InvalidRequest, Overloaded
from moeserve.shard.request import BULK_TOKENS, Request
from moeserve.v1.frames_pb2 import (
    KIND_FORWARD,
    KIND_HELLO,
    KIND_OK,
    KIND_RELEASE,
    KIND_WORKING,
    Header,
    Hello,
)
from moeserve.wire import frames
from moeserve.wire.arena import Arena
from moeserve.wire.connection import Connection
from moeserve.wire.frames import ALIGNMENT, HEAD_BYTES
from moeserve.wire.nixl import Peer
from moeserve.wire.status import Moved, check_fingerprint
from moeserve.wire.window import Window, call_back

if TYPE_CHECKING:
    from moeserve.shard.server import Server

Waiting = Generator[int, None, None]  # yields the socket event that it waits for

# A prefill moves this much at a time, so that others get a turn between.
_STEP_BYTES, _STEP_BESIDE_DECODING = 512 << 10, 64 << 10
_DESK_BYTES, _DESK_BESIDE_WINDOW = 1 << 20, 64 << 10
_INBOX_BYTES = 16 << 10  # one read takes a head and a small body
_LEND_BYTES = 32 << 10  # fewer are quicker to copy
_PLANS = 1024  # a shard among several gets about a dozen sizes for each layer
_DONE = memoryview(frames.result_head(0))
_WORKING = frames.small_frame(KIND_WORKING)
_SINK = memoryview(bytearray(_STEP_BYTES))  # takes the bodies of refused requests


class _Plan(NamedTuple):
    layer: int
    tokens: int
    caller: int
    fp8: bool
    body: frames.Body
    size: int  # of the body, as sent
    home: Arena | Window | None  # of the rows, if they are not in the body
    address: int
    desk: Window | None  # if the request fits on it


class Session:
    def __init__(self, server: "Server", sock: socket.socket) -> None:
        self._server = server
        self.connection = Connection(sock)
        self.events = EVENT_READ
        self.request: Request | None = None  # holds staging memory
        self.submitted = False  # the request is queued or running
        self.bulk = False
        self.owed = False  # the caller waits for an answer of which no byte has left yet
        self.started = self.moved = monotonic()  # the frame's first byte, and its latest
        self._head = memoryview(bytearray(HEAD_BYTES))
        self._peer: Peer | None = None  # if the caller's rows move through NIXL
        self._window: Window | None = None
        self._desk: Window | None = None
        self._likely = _INBOX_BYTES  # the size of the next frame
        self._plans: dict[bytes, _Plan] = {}  # by head
        self.steps = self._converse()

    def close(self) -> None:
        self.connection.close()
        self.steps.close()
        self._window = self._desk = None
        self._plans.clear()
        if self._peer and self._server.nixl:
            self._server.nixl.part(self._peer)

    def heartbeat(self) -> bool:
        """False if the caller has stopped reading."""
        return self.connection.send([_WORKING]) == len(_WORKING)

    def _converse(self) -> Waiting:
        server = self._server
        try:
            yield from self._greet()
            inbox = memoryview(bytearray(_INBOX_BYTES))
            if self._desk:  # a head goes just before the place of its body
                inbox = self._desk.view[ALIGNMENT - HEAD_BYTES :]
            while True:
                server.busy.discard(self)
                self.bulk = False
                yield EVENT_READ
                server.busy.add(self)
                self.started = self.moved = monotonic()
                yield from self._answer(inbox)
        except Error as error:  # the next frame's start is unknown, so the connection ends
            yield from self._refuse(error)

    def _greet(self) -> Waiting:
        server, sock = self._server, self.connection.socket
        while isinstance(sock, ssl.SSLSocket):
            try:
                sock.do_handshake()
                break
            except ssl.SSLWantReadError:
                yield EVENT_READ
            except ssl.SSLWantWriteError:
                yield EVENT_WRITE
        yield from self._read(self._head)
        header = frames.unpack(self._head.tobytes())
        if header.kind != KIND_HELLO:
            raise InvalidRequest("a connection must open with HELLO")
        body = memoryview(bytearray(frames.check_small(header)))
        yield from self._read(body)
        hello = frames.parse(Hello, body.tobytes())
        if hello.version != frames.VERSION:
            raise InvalidRequest(
                f"the caller speaks protocol version {hello.version} and the shard "
                f"{frames.VERSION}; install the same moeserve on both"
            )
        server.credentials.check_token(hello.token)
        check_fingerprint(server.fingerprint, hello.fingerprint)
        if (hello.slice_start, hello.slice_stop) != (server.rows.start, server.rows.stop):
            raise Moved(f"this shard holds rows {server.rows.start} to {server.rows.stop}")
        reply = Hello()
        if hello.nixl_agent:
            if not server.nixl:
                raise InvalidRequest("the shard was started without NIXL; serve with --nixl")
            self._peer = server.nixl.meet(hello)
            reply.MergeFrom(server.nixl.hello)
        server.admit(self)
        window = self._window = server.open_window(hello)
        local = window and call_back(hello)
        if window:
            reply.window_name, reply.window_socket = hello.window_name, bool(local)
        if not self._peer:
            self._desk = server.open_desk(_DESK_BESIDE_WINDOW if window else _DESK_BYTES)
        yield from self._write(memoryview(frames.small_frame(KIND_OK, reply.SerializeToString())))
        if local:
            server.move(self, local)

    def _answer(self, inbox: memoryview) -> Waiting:
        """Most requests arrive whole, so each step first tries to do without waiting."""
        server, connection = self._server, self.connection
        if (count := connection.receive(inbox, self._likely)) < HEAD_BYTES:
            yield from self._read(inbox[count:HEAD_BYTES])
            count = HEAD_BYTES
        head, early = inbox[:HEAD_BYTES].tobytes(), count - HEAD_BYTES
        plan = self._plans.get(head) or self._plan(head)
        layer, tokens, caller, fp8, body, size, home, address, desk = plan
        if early > size:
            raise InvalidRequest("a frame came before the answer to the one before")
        self.owed = True
        if desk:
            memory, start, rows = desk.view, ALIGNMENT, 0 if home else ALIGNMENT + body.hidden
            request = Request(layer, tokens, caller, fp8, body, start, 0, home or desk, rows, desk)
            self.request, self._likely = request, max(HEAD_BYTES + size, _INBOX_BYTES)
        else:
            request = Request(layer, tokens, caller, fp8, body, 0, 0, home)
            self.bulk, self._likely = tokens >= BULK_TOKENS and not home, _INBOX_BYTES
            try:
                server.reserve(self, request)
            except Overloaded as error:
                for done in range(early, size, _STEP_BYTES):
                    yield from self._read(_SINK[: size - done])
                yield from self._refuse(error)
                return
            memory, start = server.memory, request.offset
            memory[start : start + early] = inbox[HEAD_BYTES:count]
        if early < size:
            yield from self._read(memory[start + early : start + size])
        if address:
            yield from self._fetch(request, address)
        ids = memory[start + body.ids : start + body.ids_end].tobytes()
        try:
            server.submit(self, request, ids)
        except Error as error:
            server.release(self)
            yield from self._refuse(error)
            return

        yield EVENT_READ
        if not request.done:
            raise ConnectionAbortedError("the caller hung up, or spoke out of turn")
        self.owed = False
        if address:
            yield from self._offer(request)
        elif home:
            yield from self._write(_DONE)
        else:
            # The reply's head goes just before its rows, over the ids, to make one run of bytes.
            start, size = request.rows - HEAD_BYTES, tokens * server.spec.hidden * 2
            reply = memory[start : request.rows + size]
            reply[:HEAD_BYTES] = frames.result_head(size)
            if desk and size >= _LEND_BYTES and not connection.tls:
                reply = reply[connection.lend(desk.fd, start, len(reply)) :]
            if reply:
                yield from self._write(reply)
        server.release(self)
        server.holdings.count(layer, ids)

    def _plan(self, head: bytes) -> _Plan:
        """A FORWARD frame's fields, checked. Decoding repeats its heads, so they are kept."""
        header, spec, nixl = frames.unpack(head), self._server.spec, self._server.nixl
        layer, tokens, fp8 = header.layer, header.tokens, header.fp8
        if header.kind != KIND_FORWARD:
            raise InvalidRequest(f"expected a FORWARD frame, not kind {header.kind}")
        if layer not in spec.layers:
            raise InvalidRequest(f"layer {layer} has no experts")
        if not 1 <= tokens <= frames.MAX_TOKENS:
            raise InvalidRequest(f"a frame holds 1 to {frames.MAX_TOKENS} tokens, not {tokens}")
        if fp8 and not spec.layers[layer].fp8_activations:
            raise InvalidRequest(f"layer {layer} keeps 16-bit activations, so it takes no FP8")
        home: Arena | Window | None = None
        if header.address:
            if not (nixl and self._peer):
                raise InvalidRequest("the frame has an address, but the greeting had no NIXL agent")
            home = nixl.arena
        elif header.shared:
            if not self._window or tokens * spec.hidden * 2 > self._window.size:
                raise InvalidRequest(f"the connection has no window that holds {tokens} tokens")
            home = self._window
        body = frames.body_of(spec, tokens, fp8)
        if header.size != (size := body.hidden if home else body.end):
            raise InvalidRequest(
                f"the frame claims {header.size} bytes, but {tokens} tokens take {size}"
            )
        desk, room = self._desk, ALIGNMENT + body.hidden + (0 if home else tokens * spec.hidden * 2)
        if tokens >= BULK_TOKENS or (desk and room > desk.size):
            desk = None
        if len(self._plans) == _PLANS:
            self._plans.clear()
        self._plans[head] = plan = _Plan(
            layer, tokens, header.caller, fp8, body, size, home, header.address, desk
        )
        return plan

    def _fetch(self, request: Request, address: int) -> Waiting:
        nixl, size = self._server.nixl, request.body.end - request.body.hidden
        assert nixl and self._peer
        nixl.read(self._peer, address, request.rows, request.rows, size)
        while nixl.pending(request.rows):
            yield EVENT_WRITE  # which is always true, so the loop keeps coming back
            if self.connection.receive(self._head):
                raise ConnectionAbortedError("the caller spoke out of turn")

    def _offer(self, request: Request) -> Waiting:
        nixl = self._server.nixl
        assert nixl
        header = Header(kind=KIND_OK, address=nixl.arena.address + request.rows)
        yield from self._write(memoryview(frames.pack(header)))
        for _ in self._read(self._head):
            nixl.drive()
            yield EVENT_WRITE
        if frames.unpack(self._head.tobytes()).kind != KIND_RELEASE:
            raise InvalidRequest("expected a RELEASE frame")
        yield from self._write(_DONE)

    def _refuse(self, error: Error) -> Waiting:
        self.owed = self.bulk = False
        self._server.count_refusal(error)
        yield from self._write(memoryview(frames.refusal(error)))

    def _step(self) -> int:
        beside = self.request and self._server.scheduler.others_decode(self.request)
        return _STEP_BESIDE_DECODING if beside else _STEP_BYTES

    def _read(self, into: memoryview) -> Waiting:
        while into:
            if count := self.connection.receive(into, self._step() if self.bulk else 0):
                if count == len(into):
                    return
                into, self.moved = into[count:], monotonic()
            yield EVENT_READ

    def _write(self, data: memoryview) -> Waiting:
        while True:
            if count := self.connection.send([data[: self._step()] if self.bulk else data]):
                if count == len(data):
                    return
                data, self.moved = data[count:], monotonic()
            yield EVENT_WRITE
