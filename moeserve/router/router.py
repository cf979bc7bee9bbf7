"""The router as a library: dispatch, exchange, combine, and again on other copies if need be."""

import itertools
import operator
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import monotonic, time

import torch
from torch import Tensor

from moeserve.errors import (
    DeadlineExceeded,
    Error,
    Overloaded,
    StillUnavailable,
    Unavailable,
    WrongModel,
)
from moeserve.router.batch import Batch, check
from moeserve.router.call import Call, Chunker
from moeserve.router.dispatch import Routes, Target, Uncovered
from moeserve.router.lane import Failures, Lane
from moeserve.router.link import Dialer
from moeserve.router.nixl_lane import NixlLane
from moeserve.router.payload import Seats
from moeserve.router.roster import Roster
from moeserve.wire import frames
from moeserve.wire.address import is_loopback, split
from moeserve.wire.credentials import Credentials
from moeserve.wire.nixl import Nixl
from moeserve.wire.status import Cancelled, Moved, check_fingerprint
from moeserve.wire.topology import Topology

FROZEN_AFTER = 0.7  # seconds of silence; a working shard is heard ten times a second
CHUNK_BYTES = 2 << 20
_PATIENCE = 10.0  # seconds of silence, where no other copy could answer
_RETRY = 0.05  # seconds between looks while waiting for a better topology
_TURN = 0.025  # seconds for which all frontends prefer the same copies


def _nothing(*args: object) -> None:
    pass


class Router:
    """Safe to share between threads. A call runs in its caller's thread.

    `on_stale()` asks for a newer topology, to be passed to `update`. It must not block, and may
    raise to end the call. `on_failover(cause)` is told of each batch that is sent again.
    """

    def __init__(
        self,
        topology: Topology,
        credentials: Credentials = Credentials(),  # noqa: B008
        frozen_after: float = FROZEN_AFTER,
        on_stale: Callable[[], None] = _nothing,
        on_failover: Callable[[str], None] = _nothing,
        nixl: bool = False,
        shared_memory: bool = True,
    ) -> None:
        self._fingerprint, self._frozen_after = topology.fingerprint, frozen_after
        self._on_stale, self._on_failover = on_stale, on_failover
        self._nixl = None
        if nixl:
            loopback = all(is_loopback(split(at)[0]) for at in topology.endpoints.values())
            device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
            self._nixl = Nixl(device, credentials, loopback)
        self._dialer = Dialer(credentials, topology.fingerprint, self._nixl, shared_memory)
        self._lanes: deque[Lane] = deque()  # idle ones; the last is the warmest
        self._roster = Roster(topology, self._dialer, self._prune)
        self._chunker = Chunker()
        self._chunk_tokens = min(
            max(CHUNK_BYTES // 2 // topology.spec.hidden, 256), frames.MAX_TOKENS
        )
        self._chunks_sent = itertools.count()
        self._closed = False

    @property
    def routes(self) -> Routes:
        return self._roster.routes

    def update(self, topology: Topology) -> None:
        check_fingerprint(topology.fingerprint, self._fingerprint)
        self._roster.update(topology)

    def connect(self, timeout: float) -> Failures:
        """Open a connection to every serving shard. Returns what went wrong, by shard."""
        routes = self.routes
        lane, targets = self._new_lane(routes), routes.targets
        with ThreadPoolExecutor(32) as threads:  # a firewall costs a timeout for each shard
            errors = threads.map(partial(lane.connect, timeout=timeout), targets)
            failures = {t: error for t, error in zip(targets, errors, strict=True) if error}
        for target, error in failures.items():
            self._roster.suspect(target, error)
        self._lanes.append(lane)
        return failures

    def forward(
        self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor, timeout: float = 30.0
    ) -> Tensor:
        batch = check(self.routes.topology.spec, layer, hidden, ids, weights, None)
        self.run(batch, Call(monotonic() + timeout))
        return batch.result()

    def run(self, batch: Batch, call: Call, backoff: Callable[..., None] = operator.call) -> None:
        """Fills `batch.result()`."""
        if (tokens := len(batch.ids)) > self._chunk_tokens:
            self._chunker.run(batch, self._chunk_tokens, call, partial(backoff, self._run_chunk))
        elif tokens:
            backoff(self._run_chunk, batch, call)

    def close(self) -> None:
        self._closed = True
        self._roster.close()
        self._chunker.close()
        self._prune()

    def _run_chunk(self, batch: Batch, call: Call) -> None:
        problem: Exception | None = None
        try:
            while not self._closed:
                routes = self._roster.routes
                try:
                    if not (failures := self._attempt(routes, batch, call)):
                        return
                    problem = self._learn(failures)
                except Uncovered as error:
                    problem = Uncovered("; ".join([str(error), *self._roster.reasons()[:4]]))
                self._on_stale()
                self._roster.wait(routes, min(_RETRY, call.left("waiting for a shard")))
                call.left("waiting for a shard")
        except DeadlineExceeded as error:
            raise (StillUnavailable(f"{error}: {problem}") if problem else error) from None
        raise Cancelled("the router is closed")

    def _attempt(self, routes: Routes, batch: Batch, call: Call) -> Failures:
        # Small batches agree on copies, to share passes. Large ones take turns, to spread the load.
        large = len(batch.ids) >= self._chunk_tokens // 2
        dispatch = routes.dispatch(batch, next(self._chunks_sent) if large else int(time() / _TURN))
        if not dispatch.parts:
            batch.result().zero_()
            return {}
        try:
            lane = self._lanes.pop()
        except IndexError:
            lane = self._new_lane(routes)
        try:
            if lane.routes is not routes:
                if len(lane.seats.memory) < routes.seats:  # the pool has grown
                    lane.keep(None)
                    lane = self._new_lane(routes)
                lane.keep(routes)
            fp8 = routes.topology.spec.layers[batch.layer].fp8_activations
            failures = lane.connect_all(dispatch, call) or lane.run(batch, dispatch, fp8, call)
        except BaseException:
            lane.keep(None)  # closing is what tells the shards to drop the work
            raise
        self._lanes.append(lane)
        if self._closed:
            self._prune()
        return failures

    def _new_lane(self, routes: Routes) -> Lane:
        seats = Seats(max(routes.seats, 1), self._chunk_tokens, routes.topology.spec.hidden)
        parts = self._dialer, self._frozen_after, self._give_up, seats
        return NixlLane(*parts, self._nixl) if self._nixl else Lane(*parts)

    def _give_up(self, batch: Batch, target: Target, silent: float) -> bool:
        """Leaving a silent shard helps only if others can answer. Else it may yet wake up."""
        self._on_stale()
        return (
            self._closed
            or silent > _PATIENCE
            or target.address not in self.routes.topology.endpoints.values()
            or self._roster.without(target.address).covers(batch)
        )

    def _learn(self, failures: Failures) -> Exception:
        """Mark the shards that failed. Raises what no other attempt could mend."""
        for target, error in failures.items():
            if isinstance(error, Moved):
                self._on_failover("moved")
            # Another pool's shard can take over an address, so a wrong model is only a lost shard.
            elif isinstance(error, OSError | WrongModel) or type(error) is Unavailable:
                self._roster.suspect(target, error)
                self._on_failover("silent" if isinstance(error, TimeoutError) else "lost")
        for error in failures.values():
            if isinstance(error, Overloaded) or (
                isinstance(error, Error) and not isinstance(error, Unavailable | WrongModel)
            ):
                raise error
        return Unavailable("; ".join(f"shard {t.shard}: {error}" for t, error in failures.items()))

    def _prune(self) -> None:
        """Close idle lanes' links to shards that are down or gone."""
        for _ in range(len(self._lanes)):
            try:
                lane = self._lanes.popleft()
            except IndexError:
                return
            routes = self._roster.routes
            if self._closed or len(lane.seats.memory) < routes.seats:
                lane.keep(None)
            else:
                lane.keep(routes)
                self._lanes.append(lane)
