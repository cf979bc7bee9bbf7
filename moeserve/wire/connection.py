"""A non-blocking socket, plain or TLS, that moves bytes without copying them."""

import os
import socket
import ssl

WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Connection:
    """`receive` and `send` return how many bytes moved, which is 0 if they would block."""

    def __init__(self, sock: socket.socket) -> None:
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setblocking(False)
        self.socket = sock
        self.fd = sock.fileno()
        self.tls = isinstance(sock, ssl.SSLSocket)

    def receive(self, into: memoryview, limit: int = 0) -> int:
        """With a `limit`, stops at about that many bytes."""
        done = 0
        try:
            if not self.tls:
                if count := self.socket.recv_into(into, min(limit, len(into))):
                    return count
            # TLS yields one record a call. Records are taken whole, since poll cannot see the rest.
            else:
                while count := self.socket.recv_into(into[done:]):
                    done += count
                    if done == len(into) or 0 < limit <= done:
                        return done
        except WOULD_BLOCK:
            return done
        raise ConnectionResetError("the peer closed the connection")

    def send(self, parts: list[bytes | memoryview]) -> int:
        """Removes what was sent from `parts`."""
        done = 0
        try:
            while parts:
                if self.tls or len(parts) == 1:
                    count = self.socket.send(parts[0])
                else:
                    count = self.socket.sendmsg(parts)
                done += count
                while parts and count >= len(parts[0]):
                    count -= len(parts.pop(0))
                if count:
                    parts[0] = memoryview(parts[0])[count:]
                if not self.tls:
                    break
        except WOULD_BLOCK:
            pass
        return done

    def lend(self, fd: int, offset: int, size: int) -> int:
        """Send a file's pages themselves, without TLS. Leave them until the peer has read them."""
        try:
            return os.sendfile(self.fd, fd, offset, size)
        except BlockingIOError:
            return 0

    def close(self) -> None:
        self.socket.close()
