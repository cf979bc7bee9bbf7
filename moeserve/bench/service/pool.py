"""A pool of plain processes, without Ray, that starts in seconds."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch

from moeserve.bench.service.worker import Worker
from moeserve.bench.shapes import Shape, random_weights
from moeserve.errors import InvalidRequest
from moeserve.kernels.weights import ExpertWeights
from moeserve.router.service import RouterService
from moeserve.shard.executor import Executor, Progress
from moeserve.shard.loading import Experts, Source
from moeserve.shard.request import Request
from moeserve.shard.shard import Shard
from moeserve.spec.holdings import Site
from moeserve.spec.model import ModelSpec
from moeserve.spec.placement import Placement, ShardPlan, split_rows
from moeserve.spec.planning import place
from moeserve.spec.scheme import Layout, Scheme
from moeserve.wire.credentials import Credentials
from moeserve.wire.topology import Topology

_started: dict[str, Any] = {}  # in a worker: its shard or its router


@dataclass(frozen=True)
class RandomSource:
    """The same weights in every layer. Each layer still has its own memory."""

    spec: ModelSpec
    fingerprint: str = "random"

    def read(
        self, layer: int, experts: Sequence[int], rows: range, device: torch.device
    ) -> ExpertWeights:
        spec = self.spec
        shape = Shape(len(experts), 1, spec.hidden, len(rows))
        return _weights(shape, spec.layers[layer], device)


@cache
def _weights(shape: Shape, scheme: Scheme, device: torch.device) -> ExpertWeights:
    return random_weights(shape.spec(scheme), scheme.layout, device)


class _Echo:
    """An executor that is done at once, so that the rows go back as they came."""

    polled, threads = True, 1

    def __init__(self, awake: float) -> None:
        self.awake = awake

    def is_warm(self, layers: Iterable[int]) -> bool:
        return True

    def warm(self, layers: Iterable[int], progress: Progress | None = None) -> None: ...

    def set_threads(self, count: int) -> None: ...

    def attach(self) -> None: ...

    def launch(self, batch: list[Request]) -> None: ...

    def done(self) -> bool:
        return True

    def close(self) -> None: ...


class EchoShard(Shard):
    """The real server without weights or arithmetic, for timing the wire alone."""

    awake = 0.0

    def _open_executor(self, spec: ModelSpec) -> Executor:
        return _Echo(self.awake)

    def start(self, experts: Experts, progress: Progress | None = None) -> str:
        for layer, ids in experts.items():
            self._holdings.mark(layer, ids, True)
        return super().start({})


class AwakeEchoShard(EchoShard):
    """Polls between requests as a GPU shard does, which takes a core."""

    awake = 0.01


def even_placement(spec: ModelSpec, shards: int, tp: int = 1, copies: int = 1) -> Placement:
    slots = dict.fromkeys(Layout, spec.experts * len(spec.layers) + 1)
    sites = [Site(shard, shard % tp, "here", slots) for shard in range(shards)]
    return place(spec, sites, copies, Placement(split_rows(spec.intermediate, tp), ()))


def _start_shard(
    kind: type[Shard], source: Source, plan: ShardPlan, rows: range, options: dict[str, Any]
) -> str:
    slots = dict.fromkeys(Layout, sum(map(len, plan.experts.values())))
    _started["shard"] = shard = kind(source, rows, slots, **options)
    return shard.start(plan.experts)


def _shard_stats() -> dict[str, Any]:
    return _started["shard"].stats()


class _Fixed:
    def status(self) -> dict[str, Any]:
        return {}

    def scale(self, shards: int) -> None:
        self.rebalance()

    def rebalance(self) -> None:
        raise InvalidRequest("a benchmark's pool cannot be changed")


def _start_router(credentials: Credentials) -> str:
    _started["router"] = service = RouterService(_Fixed(), credentials, port=0)
    return service.address


def _update_router(topology: Topology) -> None:
    _started["router"].update(topology)


class ProcessPool:
    def __init__(
        self,
        source: Source,
        placement: Placement,
        device: str = "cpu",
        credentials: Credentials = Credentials(),  # noqa: B008
        kind: type[Shard] = Shard,
        routers: int = 1,
        **options: Any,
    ) -> None:
        self._source, self._placement, self._kind = source, placement, kind
        self._options = {"device": device, "credentials": credentials, **options}
        self._workers = ExitStack()
        self.shards: dict[int, Worker] = {}
        self.endpoints: dict[int, str] = {}
        try:
            self.routers = [self._workers.enter_context(Worker()) for _ in range(routers)]
            self.addresses = [router.run(_start_router, credentials) for router in self.routers]
            self.start_shards(placement.shards)
        except BaseException:
            self.close()
            raise
        self.address = ",".join(self.addresses)

    def start_shards(self, plans: Iterable[ShardPlan]) -> None:
        starting = {}
        for plan in plans:
            self.shards[plan.shard] = worker = self._workers.enter_context(Worker())
            rows = self._placement.slices[plan.slice]
            starting[plan.shard] = worker.start(
                _start_shard, self._kind, self._source, plan, rows, self._options
            )
        self.endpoints |= {shard: address.result() for shard, address in starting.items()}
        source = self._source
        topology = Topology("", source.fingerprint, source.spec, self._placement, self.endpoints)
        for router in self.routers:
            router.run(_update_router, topology)

    def stats(self, shard: int = 0) -> dict[str, Any]:
        return self.shards[shard].run(_shard_stats)

    def close(self) -> None:
        self._workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
