"""A call to the pool in two halves, so that shared experts can run between them."""

from concurrent.futures import Future
from typing import Protocol

from torch import Tensor

from moeserve.client import Client


class Exchange(Protocol):
    def send(
        self,
        layer: int,
        hidden: Tensor,  # [T, H]
        ids: Tensor,  # [T, k]
        weights: Tensor,  # [T, k]
        padding: Tensor | None,  # [T] bool: rows that are not sent, and come back as zeros
    ) -> None: ...

    def receive(self, out: Tensor) -> None: ...


class HostExchange:
    """For a frontend on a CPU. On a GPU it is `handoff.stream.StreamExchange`."""

    _reply: Future[Tensor]

    def __init__(self, client: Client) -> None:
        self._client = client

    def send(
        self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor, padding: Tensor | None
    ) -> None:
        ids = ids if padding is None else ids.masked_fill(padding[:, None], -1)
        self._reply = self._client.submit(layer, hidden, ids, weights)

    def receive(self, out: Tensor) -> None:
        out.copy_(self._reply.result())
