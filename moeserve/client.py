"""What a frontend calls."""

import logging
import random
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Literal, Self, TypeVar, get_args

import torch
from torch import Tensor

from moeserve.errors import (
    DeadlineExceeded,
    Error,
    InvalidRequest,
    StillUnavailable,
    Unauthenticated,
    Unavailable,
    WrongModel,
)
from moeserve.router.batch import Batch, check
from moeserve.router.call import Call
from moeserve.router.link import name_of
from moeserve.router.remote import Relay
from moeserve.router.router import FROZEN_AFTER, Router
from moeserve.v1.experts_pb2 import DescribeRequest, DescribeResponse
from moeserve.wire.admin import AdminClient as AdminClient
from moeserve.wire.credentials import Credentials
from moeserve.wire.routers import Routers
from moeserve.wire.status import Cancelled, check_fingerprint
from moeserve.wire.topology import Topology, decode

log = logging.getLogger(__name__)

Route = Literal["auto", "direct", "router"]
T = TypeVar("T")

SUBMIT_THREADS = 16  # further submitted calls wait their turn, within their timeout
# A direct client asks for the placement once both have passed. The calls keep the cost of asking,
# which a pool's routers bear, in proportion to its work rather than to its number of clients.
_REFRESH_SECONDS, _REFRESH_CALLS = 1.0, 64
_DESCRIBE_TIMEOUT = 3.0
_BACKOFF = (0.002, 0.25)  # seconds, doubling from the first to the last


class Client:
    """A connection to an expert pool. Safe to share between threads.

    `address` is HOST:PORT, or several, as a list or joined by commas. With `route="direct"` tensors
    go straight to the shards; with `"router"` they go through gRPC; `"auto"` is direct if the
    shards can be reached. The client stays bound to the weights that it first met, or that
    `fingerprint` names. `timeout` is the default for calls, and bounds the wait for a ready pool.
    Rows for a shard on this machine go through shared memory, unless `shared_memory` is False.
    """

    def __init__(
        self,
        address: str | Sequence[str],
        route: Route = "auto",
        token: str | None = None,
        credentials: Credentials | None = None,
        fingerprint: str | None = None,
        timeout: float = 30.0,
        frozen_after: float = FROZEN_AFTER,
        nixl: bool = False,
        shared_memory: bool = True,
    ) -> None:
        if route not in get_args(Route):
            raise InvalidRequest(f"route {route!r} is not auto, direct or router")
        if nixl and route == "router":
            raise InvalidRequest("nixl=True needs the direct route")
        if credentials is None:
            credentials = Credentials.from_env(token=token)
        elif token:
            credentials = replace(credentials, token=token)
        self.timeout = timeout
        self._caller = secrets.randbits(64)
        self._closed = False
        self._expected, self._version = fingerprint, ""
        self._refusal: Error | None = None  # why the latest placement was not accepted
        self._stale, self._refresh_at, self._calls = threading.Event(), 0.0, 0
        self._routers = Routers(address, credentials, credentials.token)
        self._submitted = ThreadPoolExecutor(SUBMIT_THREADS, "moeserve-submit")
        try:
            call = self._call(None)
            topology = _retrying(lambda call: self._describe(call.left("connecting")), call)
            assert topology is not None
            self.model, self.spec = topology.model, topology.spec
            self.fingerprint = self._expected = topology.fingerprint
            direct = None
            if route != "router":
                router = Router(
                    topology,
                    credentials,
                    frozen_after,
                    self._ask_again,
                    nixl=nixl,
                    shared_memory=shared_memory,
                )
                direct = self._reach(router, call, required=route == "direct" or nixl)
        except BaseException:
            self._routers.close()
            raise
        self.route: Route = "direct" if direct else "router"
        self._path = direct or Relay(self._routers, self.fingerprint)
        if direct:
            name = "moeserve-placement"
            threading.Thread(target=self._follow, args=(direct,), name=name, daemon=True).start()

    def forward(
        self,
        layer: int,
        hidden: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        timeout: float | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """The weighted sum of each token's experts, with `hidden`'s shape, dtype and device.

        An id of -1 means no expert. While the pool is unavailable or overloaded, this keeps trying
        until `timeout` seconds have passed.
        """
        call = self._call(timeout, spin=True)
        return self._run(check(self.spec, layer, hidden, topk_ids, topk_weights, out), call)

    def submit(
        self,
        layer: int,
        hidden: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        timeout: float | None = None,
        out: Tensor | None = None,
    ) -> Future[Tensor]:
        """`forward` in the background. Leave the tensors unchanged until the future is done."""
        call = self._call(timeout)
        origin = None
        if isinstance(hidden, Tensor) and hidden.is_cuda:
            stream = torch.cuda.current_stream(hidden.device)
            origin = stream, stream.record_event()

        def run() -> Tensor:
            call.left("waiting for its turn")
            return self._run(check(self.spec, layer, hidden, topk_ids, topk_weights, out), call)

        inference = torch.is_inference_mode_enabled()
        return self._submitted.submit(self._in_background, run, inference, origin)

    def close(self) -> None:
        """Calls that are still running end in an error."""
        if self._routers.inherited:
            return
        self._closed = True
        self._stale.set()
        self._submitted.shutdown(wait=False, cancel_futures=True)
        self._path.close()
        self._routers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _call(self, timeout: float | None, spin: bool = False) -> Call:
        self._routers.check_process()
        if self._closed:
            raise InvalidRequest("the client is closed")
        seconds = self.timeout if timeout is None else timeout
        if not isinstance(seconds, (int, float)) or not seconds > 0:
            raise InvalidRequest(f"timeout is {seconds!r}; it must be a positive number of seconds")
        now = time.monotonic()
        self._calls += 1
        if now > self._refresh_at and self._calls >= _REFRESH_CALLS:
            self._refresh_at, self._calls = now + _REFRESH_SECONDS, 0
            self._stale.set()
        return Call(now + seconds, self._caller, self._is_open, spin)

    def _is_open(self) -> bool:
        return not self._closed

    def _run(self, batch: Batch, call: Call) -> Tensor:
        self._path.run(batch, call, _retrying)
        return batch.result()

    def _in_background(
        self,
        run: Callable[[], Tensor],
        inference: bool,
        origin: tuple[torch.cuda.Stream, torch.cuda.Event] | None,
    ) -> Tensor:
        with torch.inference_mode(inference):
            if origin is None:
                return run()
            # On the caller's stream, the copies would wait for the work that they should overlap.
            stream, ready = origin
            side = torch.cuda.Stream(stream.device)
            side.wait_event(ready)
            with torch.cuda.stream(side):
                result = run()
            side.synchronize()
            result.record_stream(stream)
            return result

    def _describe(self, timeout: float) -> Topology | None:
        """None if nothing has changed."""
        request = DescribeRequest(known_version=self._version)
        try:
            reply = self._routers.call(
                "Experts/Describe", request, DescribeResponse, min(timeout, _DESCRIBE_TIMEOUT)
            )
        except DeadlineExceeded as error:
            raise Unavailable(str(error)) from None
        if reply.version == self._version:
            return None
        check_fingerprint(reply.model.fingerprint, self._expected or reply.model.fingerprint)
        self._version = reply.version
        return decode(reply)

    def _reach(self, router: Router, call: Call, required: bool) -> Router | None:
        """The router, if the shards that it can reach hold all that the pool's do."""
        failures = router.connect(_DESCRIBE_TIMEOUT)
        topology, lost = router.routes.topology, {target.shard for target in failures}
        endpoints = {shard: at for shard, at in topology.endpoints.items() if shard not in lost}
        if (
            not failures
            or replace(topology, endpoints=endpoints).uncovered() == topology.uncovered()
        ):
            return router
        target, error = next(iter(failures.items()))
        if required and not isinstance(error, Unauthenticated | InvalidRequest):
            return router  # calls wait for the shard, as they would if it had died a moment later
        router.close()
        if required:
            raise error
        reason = error if isinstance(error, Error) else f"{name_of(target)}: {error}"
        log.warning("using the slower gRPC route, since a shard cannot be reached: %s", reason)
        return None

    def _ask_again(self) -> None:
        self._stale.set()
        if self._refusal:
            raise type(self._refusal)(str(self._refusal))

    def _follow(self, router: Router) -> None:
        while self._stale.wait() and not self._closed:
            self._stale.clear()
            try:
                if topology := self._describe(_DESCRIBE_TIMEOUT):
                    router.update(topology)
                    self.spec = topology.spec
                self._refusal = None
            except (WrongModel, Unauthenticated) as error:
                self._refusal = error
            except Error as error:  # the shards may well go on serving without their routers
                log.debug("cannot refresh the placement: %s", error)
                self._refusal = None
            time.sleep(0.01)


def _retrying(attempt: Callable[..., T], *args: Any) -> T:
    """`attempt(*args)`, whose last is a `Call`, while the pool is unavailable or overloaded."""
    pause, longest = _BACKOFF
    problem: Unavailable | None = None
    while True:
        try:
            return attempt(*args)
        except (Cancelled, StillUnavailable):
            raise
        except DeadlineExceeded as error:
            raise (StillUnavailable(f"{error}: {problem}") if problem else error) from None
        except Unavailable as error:
            problem = error
        try:
            time.sleep(min(pause * random.uniform(0.5, 1), args[-1].left("retrying")))
            args[-1].left("retrying")
        except DeadlineExceeded as error:
            raise StillUnavailable(f"{error}: {problem}") from None
        pause = min(2 * pause, longest)
