"""An operator's client. It needs no torch, so that commands start at once."""

import json
from collections.abc import Sequence
from typing import Any, Self

from moeserve.errors import InvalidRequest
from moeserve.v1 import admin_pb2
from moeserve.wire.credentials import Credentials
from moeserve.wire.routers import Routers


class AdminClient:
    """Looks at a pool and changes it. It does not wait for the pool to be ready."""

    def __init__(
        self,
        address: str | Sequence[str],
        credentials: Credentials | None = None,
        timeout: float = 3600.0,  # for a change; loading more shards can take minutes
    ) -> None:
        credentials = credentials or Credentials.from_env()
        self._routers = Routers(address, credentials, credentials.admin_token or credentials.token)
        self._timeout = timeout

    def status(self) -> dict[str, Any]:
        return self._ask("Status", admin_pb2.StatusRequest(), min(self._timeout, 10.0))

    def scale(self, shards: int) -> dict[str, Any]:
        if not 0 < shards < 1 << 31:
            raise InvalidRequest(f"--shards {shards} must be a positive number of shards")
        return self._ask("Scale", admin_pb2.ScaleRequest(shards=shards), self._timeout)

    def rebalance(self) -> dict[str, Any]:
        return self._ask("Rebalance", admin_pb2.RebalanceRequest(), self._timeout)

    def close(self) -> None:
        self._routers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _ask(self, method: str, request: object, timeout: float) -> dict[str, Any]:
        report = self._routers.call(f"Admin/{method}", request, admin_pb2.Report, timeout)
        return json.loads(report.json)
