"""The pool that a frontend uses, and the model that it must hold."""

import logging
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import cast

import grpc

from moeserve.client import Client, Route
from moeserve.errors import StillUnavailable
from moeserve.wire.credentials import Credentials
from moeserve.wire.routers import Routers

log = logging.getLogger(__name__)

TIMEOUT = 600.0  # seconds that a call waits: a large model's shard takes minutes to restart
CONNECT_TIMEOUT = 20.0  # seconds until an address where nothing listens counts as a mistake


@dataclass(frozen=True)
class Target:
    """It holds no secret, so it can go on a command line."""

    address: str
    fingerprint: str  # checked now, and on every reconnection
    route: str = "auto"
    timeout: float = TIMEOUT

    def connect(self, token: str | None = None) -> Client:
        """A service that answers but is still loading gets the whole timeout."""
        route = cast(Route, self.route)  # the client refuses any other
        attempt = partial(Client, self.address, route, token, fingerprint=self.fingerprint)
        try:
            client = attempt(timeout=min(self.timeout, CONNECT_TIMEOUT))
        except StillUnavailable as error:
            if self.timeout <= CONNECT_TIMEOUT or not _listening(self.address):
                raise
            log.warning("moeserve: waiting up to %g s for the pool: %s", self.timeout, error)
            client = attempt(timeout=self.timeout)
        client.timeout = self.timeout
        return client


def _listening(address: str) -> bool:
    with closing(Routers(address, Credentials.from_env(), None)) as routers:
        for channel in routers.channels:
            with suppress(grpc.FutureTimeoutError):
                grpc.channel_ready_future(channel).result(timeout=2)
                return True
    return False
