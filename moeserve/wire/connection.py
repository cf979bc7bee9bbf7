"""A non-blocking socket, plain or TLS, that moves bytes without copying them."""

import socket
import ssl

WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Connection:
    """`receive` and `send` return how many bytes moved, which is 0 if they would block."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setblocking(False)
        self.socket = sock
        self.fd = sock.fileno()
        self._tls = isinstance(sock, ssl.SSLSocket)

    def receive(self, into: memoryview, limit: int = 0) -> int:
        """With a `limit`, stops at about that many bytes."""
        done = 0
        try:
            if not self._tls:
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

    def send(self, parts: list[memoryview]) -> int:
        """Removes what was sent from `parts`."""
        done = 0
        try:
            while parts:
                count = self.socket.send(parts[0]) if self._tls else self.socket.sendmsg(parts)
                done += count
                while parts and count >= len(parts[0]):
                    count -= len(parts.pop(0))
                if count:
                    parts[0] = parts[0][count:]
                if not self._tls:
                    break
        except WOULD_BLOCK:
            pass
        return done

    def close(self) -> None:
        self.socket.close()
