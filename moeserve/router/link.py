"""The caller's end of one connection to a shard."""

import socket
import ssl
import sys
from contextlib import closing, nullcontext
from time import monotonic

import numpy as np

from moeserve.errors import Error, InvalidRequest, Unauthenticated, Unavailable
from moeserve.router.dispatch import Target
from moeserve.v1.frames_pb2 import KIND_HELLO, KIND_OK, KIND_RELEASE, KIND_WORKING, Header, Hello
from moeserve.wire import frames, window
from moeserve.wire.address import split
from moeserve.wire.connection import Connection
from moeserve.wire.credentials import Credentials
from moeserve.wire.frames import forward_head
from moeserve.wire.nixl import Nixl, Peer
from moeserve.wire.status import REFUSALS

Rows = memoryview | int  # their bytes, or their address for NIXL
_NOTHING = memoryview(b"")
_LARGE_COPY = 256 << 10


class Link:
    """Carries one request at a time. A broken connection raises OSError, a refusal an `Error`."""

    def __init__(self, target: Target, sock: socket.socket) -> None:
        self.target = target
        self.connection = Connection(sock)
        self.unsent: list[bytes | memoryview] = []
        self.window = _NOTHING  # memory shared with the shard
        self.heard = 0.0  # when a byte last moved, either way
        self.peer: Peer | None = None  # with NIXL, as are the next two
        self.address = 0  # of the latest result
        self._nixl: Nixl | None = None
        self._head = memoryview(bytearray(frames.HEAD_BYTES))
        self._wanted = self._result = self._head
        self._expected = b""  # the result's head
        self._kind: int | None = None  # of the frame whose body is being read

    def send(
        self, layer: int, caller: int, tokens: int, routing: bytes, rows: Rows, fp8: bool
    ) -> None:
        size = len(routing) + -len(routing) % frames.ALIGNMENT
        routing, address, shared = routing.ljust(size, b"\0"), 0, bool(self.window)
        if isinstance(rows, int):
            address, rows = rows, _NOTHING
        elif shared:
            _copy(self.window, rows)
            rows = _NOTHING
        head = forward_head(size + len(rows), layer, tokens, fp8, caller, address, shared)
        self.unsent = [head + routing, rows] if rows else [head + routing]
        self.connection.send(self.unsent)

    def release(self) -> None:
        self.unsent = [frames.small_frame(KIND_RELEASE)]
        self.connection.send(self.unsent)

    def expect(self, result: memoryview, now: float) -> None:
        self._result = result
        self._expected = frames.result_head(0 if self.window else len(result))
        self._wanted, self._kind, self.heard = self._head, None, now

    def advance(self, now: float) -> bool:
        """Move what can be moved. True once the whole result has landed."""
        if self.unsent and self.connection.send(self.unsent):
            self.heard = now
        while count := self.connection.receive(self._wanted):
            self.heard = now
            if count < len(self._wanted):
                self._wanted = self._wanted[count:]
                return False
            if self._kind is None:
                self._open_frame()
                if self._wanted:
                    continue
            if self._kind == KIND_OK:
                self._wanted = self._result = self._head  # let go of the caller's tensor
                return True
            raise _refusal(self.target, self._kind, self._result.tobytes())
        return False

    def meet(self, nixl: Nixl, hello: Hello) -> None:
        self.peer, self._nixl = nixl.meet(hello), nixl

    def close(self) -> None:
        self.connection.close()
        if self.window:
            window.map_over(self.window)
            self.window = _NOTHING
        if self._nixl and self.peer:
            self._nixl.part(self.peer)
            self._nixl = None

    def _open_frame(self) -> None:
        if self._head.obj == self._expected and not self.unsent:
            self._wanted, self._kind = self._result, KIND_OK
            if self.window:
                _copy(self._result, self.window[: len(self._result)])
                self._wanted = _NOTHING
            return
        header = _header(self._head.tobytes())
        if header.kind == KIND_WORKING and not header.size:
            self._wanted = self._head
        elif header.kind == KIND_OK and header.address and not self._result:
            self._wanted, self._kind, self.address = self._result, KIND_OK, header.address
        elif header.kind in REFUSALS and header.size:
            self._wanted = self._result = memoryview(bytearray(header.size))
            self._kind = header.kind
        else:
            raise ConnectionError("the shard's frame does not fit the request")


class Dialer:
    def __init__(
        self, credentials: Credentials, fingerprint: str, nixl: Nixl | None, shared_memory: bool
    ) -> None:
        self._credentials, self._fingerprint, self._nixl = credentials, fingerprint, nixl
        self._shared_memory = shared_memory and not nixl
        self._tls = credentials.client_context()

    def dial(self, target: Target, timeout: float, seat: memoryview = _NOTHING) -> Link:
        """Connect and authenticate in `timeout` seconds.

        A shard nearby is offered a window, which takes the place of `seat` until the link closes.
        """
        deadline = monotonic() + timeout
        host, port = split(target.address)
        sock = socket.create_connection((host, port), timeout)
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                name = self._credentials.server_name or host
                sock = self._tls.wrap_socket(sock, server_hostname=name)
            hello = Hello(
                version=frames.VERSION,
                token=self._credentials.token,
                fingerprint=self._fingerprint,
                slice_start=target.rows.start,
                slice_stop=target.rows.stop,
            )
            if self._nixl:
                hello.MergeFrom(self._nixl.hello)
            nearby = sys.platform == "linux" and sock.getsockname()[0] == sock.getpeername()[0]
            offers = self._shared_memory and nearby and 0 < len(seat) <= window.MAX_BYTES
            with closing(window.Offer(len(seat), hello)) if offers else nullcontext() as offer:
                sock.sendall(frames.small_frame(KIND_HELLO, hello.SerializeToString()))
                header = _header(_read(sock, frames.HEAD_BYTES, deadline))
                body = _read(sock, header.size, deadline)
                if header.kind != KIND_OK:
                    raise _refusal(target, header.kind, body)
                reply = frames.parse(Hello, body)
                if offer and reply.window_socket:
                    sock.close()
                    sock = offer.accept()
                link = Link(target, sock)
                if offer and reply.window_name:
                    offer.map(seat)
                    link.window = seat
            if self._nixl:
                link.meet(self._nixl, reply)
            return link
        except BaseException as error:
            sock.close()
            if isinstance(error, ssl.SSLError) and _is_about_certificates(error):
                raise Unauthenticated(
                    f"{name_of(target)}: {error}; check MOESERVE_TLS_CA, _NAME, _CERT and _KEY"
                ) from None
            raise


def name_of(target: Target) -> str:
    return f"shard {target.shard} at {target.address}"


def _copy(into: memoryview, data: memoryview) -> None:
    """To the start of `into`. Rows that were put in their seat are in the window already."""
    if into.obj is data.obj:
        return
    if len(data) < _LARGE_COPY:
        into[: len(data)] = data
    else:  # numpy lets other chunks' threads run meanwhile
        np.copyto(np.asarray(into[: len(data)]), np.asarray(data))


def _is_about_certificates(error: ssl.SSLError) -> bool:
    return any(word in (error.reason or "") for word in ("CERTIFICATE", "UNKNOWN_CA"))


def _header(head: bytes) -> Header:
    """Of any frame but a result. A peer that talks nonsense counts as a broken connection."""
    try:
        header = frames.unpack(head)
        frames.check_small(header)
    except InvalidRequest as error:
        raise ConnectionError(str(error)) from None
    return header


def _refusal(target: Target, kind: int | None, message: bytes) -> Error:
    return REFUSALS.get(kind or 0, Unavailable)(
        f"{name_of(target)}: {message.decode(errors='replace')}"
    )


def _read(sock: socket.socket, size: int, deadline: float) -> bytes:
    data = b""
    while len(data) < size:
        sock.settimeout(max(deadline - monotonic(), 0.001))
        if not (more := sock.recv(size - len(data))):
            raise ConnectionResetError("the shard closed the connection; does it need TLS?")
        data += more
    return data
