"""Routers as a client sees them: several gRPC addresses, of which one is in use."""

import os
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import grpc

from moeserve.errors import DeadlineExceeded, InvalidRequest, Unavailable
from moeserve.wire.channel import bearer, open_channel
from moeserve.wire.credentials import Credentials
from moeserve.wire.status import Cancelled, error_of

T = TypeVar("T")


class Routers:
    def __init__(
        self, addresses: str | Sequence[str], credentials: Credentials, token: str | None
    ) -> None:
        listed = addresses.split(",") if isinstance(addresses, str) else addresses
        if not isinstance(listed, Collection) or not all(isinstance(a, str) for a in listed):
            raise InvalidRequest(f"address {addresses!r} is not HOST:PORT, or a list of those")
        self.addresses = [address.strip() for address in listed]
        if not self.addresses:
            raise InvalidRequest("no address was given; pass HOST:PORT")
        self.channels = [open_channel(address, credentials) for address in self.addresses]
        self.metadata = bearer(token)
        self._current = 0
        self._pid = os.getpid()

    @property
    def inherited(self) -> bool:
        """Through a fork. Parent and child would then take each other's answers."""
        return os.getpid() != self._pid

    def check_process(self) -> None:
        if self.inherited:
            raise InvalidRequest(
                "the client was made before a fork, so it is the parent's; make one in each process"
            )

    def on_any(self, attempt: Callable[[int], T]) -> T:
        """`attempt(index)` on the router in use, then on the others while they are unavailable."""
        self.check_process()
        errors, first = [], self._current
        for step in range(len(self.addresses)):
            index = (first + step) % len(self.addresses)
            try:
                result = attempt(index)
                self._current = index
                return result
            except grpc.RpcError as failure:
                error = error_of(failure, self.addresses[index])
            except ValueError as failure:  # how gRPC reports a closed channel
                raise Cancelled(f"the client is closed: {failure}") from None
            if isinstance(error, DeadlineExceeded):  # it may be frozen: start elsewhere next time
                self._current = (index + 1) % len(self.addresses)
            if not isinstance(error, Unavailable):
                raise error
            errors.append(error)
        raise type(errors[-1])("; ".join(map(str, errors)))

    def call(self, method: str, request: Any, response: type[T], timeout: float) -> T:
        def attempt(index: int) -> T:
            rpc = self.channels[index].unary_unary(
                f"/moeserve.v1.{method}",
                type(request).SerializeToString,
                response.FromString,  # type: ignore[attr-defined]
            )
            return rpc(request, timeout=timeout, metadata=self.metadata)

        return self.on_any(attempt)

    def close(self) -> None:
        for channel in () if self.inherited else self.channels:
            channel.close()
