"""The pool that a frontend uses, and the model that it must hold."""

from dataclasses import dataclass

from moeserve.client import Client

TIMEOUT = 600.0  # seconds that a call waits: a large model's shard takes minutes to restart
CONNECT_TIMEOUT = 20.0  # at start-up, a wrong address is likelier than a restart


@dataclass(frozen=True)
class Target:
    """It holds no secret, so it can go on a command line."""

    address: str
    fingerprint: str  # checked now, and on every reconnection
    route: str = "auto"
    timeout: float = TIMEOUT

    def connect(self, token: str | None = None) -> Client:
        client = Client(
            self.address,
            route=self.route,
            token=token,
            fingerprint=self.fingerprint,
            timeout=min(self.timeout, CONNECT_TIMEOUT),
        )
        client.timeout = self.timeout
        return client
