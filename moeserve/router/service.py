"""The router behind gRPC."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any, Protocol

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from moeserve.errors import Error, InvalidRequest, Overloaded, Unavailable
from moeserve.metrics import MetricsServer, RouterMetrics
from moeserve.router.batch import check
from moeserve.router.call import Call
from moeserve.router.handlers import ADMIN, EXPERTS, Guard, handlers, token_of
from moeserve.router.router import FROZEN_AFTER, Router
from moeserve.v1 import experts_pb2 as pb
from moeserve.wire import tensors
from moeserve.wire.address import bind, join, listen
from moeserve.wire.channel import SERVER_OPTIONS
from moeserve.wire.credentials import Credentials
from moeserve.wire.status import check_fingerprint, code_of
from moeserve.wire.topology import Topology, encode

MAX_IN_FLIGHT = 64  # requests being answered
MAX_CALLS = 1024  # open gRPC calls; an idle stream holds a thread and nothing else
LONGEST_WAIT = 600.0  # seconds, for a request that names no timeout
_Health = health_pb2.HealthCheckResponse


class Admin(Protocol):
    """Whoever manages the shards. Called on gRPC's threads."""

    def status(self) -> dict[str, Any]: ...

    def scale(self, shards: int) -> Any: ...

    def rebalance(self) -> Any: ...


class RouterService:
    """Listens at once, and answers UNAVAILABLE until a topology has covered every expert."""

    def __init__(
        self,
        admin: Admin,
        credentials: Credentials = Credentials(),  # noqa: B008
        host: str = "127.0.0.1",
        port: int | range = 50051,
        metrics_port: int | range | None = None,
        reuse_port: bool = False,
        frozen_after: float = FROZEN_AFTER,
        max_in_flight: int = MAX_IN_FLIGHT,
    ) -> None:
        credentials.check_listener(host)
        self.admin, self.credentials, self._frozen_after = admin, credentials, frozen_after
        self._max_in_flight = max_in_flight
        self._router: Router | None = None
        self._topology: Topology | None = None
        self._description = pb.DescribeResponse()
        self._uncovered: dict[int, tuple[int, ...]] = {}
        self._updating, self._idle = threading.Lock(), threading.Condition()
        self._draining = False
        self.in_flight = 0
        self.metrics = RouterMetrics()
        self._export()

        self._threads = ThreadPoolExecutor(MAX_CALLS, "moeserve-grpc")
        self._server = grpc.server(
            self._threads,
            handlers=handlers(self),
            interceptors=[Guard(self)],
            options=[*SERVER_OPTIONS, ("grpc.so_reuseport", int(reuse_port))],
            maximum_concurrent_rpcs=MAX_CALLS,
        )
        self._health = health.HealthServicer()
        self._health.set("liveness", _Health.SERVING)
        self._announce()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = (EXPERTS, ADMIN, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self._server)
        self.port = bind(host, port, lambda port: self._listen(host, port, reuse_port))
        self.address = join(host, self.port)
        self._server.start()
        self._http = None
        if metrics_port is not None:
            try:
                registry = self.metrics.registry
                self._http = MetricsServer(registry, lambda: self.ready, host, metrics_port)
            except Error:
                self.stop(0)
                raise
        self.metrics_port = self._http and self._http.port

    @property
    def ready(self) -> bool:
        return self._router is not None and not self._uncovered and not self._draining

    @property
    def health(self) -> Any:
        return _Health.SERVING if self.ready else _Health.NOT_SERVING

    @property
    def router(self) -> Router:
        if self._router is None:
            raise Unavailable("the pool is starting: its experts are not all loaded yet")
        return self._router

    def update(self, topology: Topology) -> None:
        with self._updating:
            if topology == self._topology:
                return
            uncovered = topology.uncovered()
            if self._router:
                self._router.update(topology)
            self._topology, self._uncovered = topology, uncovered
            self._description = encode(topology)
            if not self._router and not uncovered:
                self._router = Router(
                    topology,
                    self.credentials,
                    self._frozen_after,
                    on_failover=lambda cause: self.metrics.failovers.labels(cause).inc(),
                )
            self._announce()

    def stop(self, grace: float = 30.0) -> None:
        """Turn away new requests, so that clients move on, and finish those under way."""
        with self._updating:
            if self._draining:
                return
            self._draining = True
            self._announce()
        deadline = monotonic() + grace
        stopped = self._server.stop(grace)
        with self._idle:
            self._idle.wait_for(lambda: not self.in_flight, grace)
        # Replies may still be leaving. After that, only idle streams are left to hold it up.
        stopped.wait(min(max(deadline - monotonic(), 0), 1.0))
        self._server.stop(0).wait()
        if self._router:
            self._router.close()
        self._threads.shutdown(wait=False)
        if self._http:
            self._http.close()

    # The API without its transport, which Ray Serve calls too.

    def authenticate(self, metadata: Iterable[tuple[str, Any]]) -> None:
        self.credentials.check_token(token_of(metadata))

    def describe(self, request: pb.DescribeRequest) -> pb.DescribeResponse:
        self._serving_router()
        if request.known_version == (description := self._description).version:
            return pb.DescribeResponse(version=description.version)
        return description

    def forward(
        self,
        request: pb.ForwardRequest,
        timeout: float | None = None,
        wanted: Callable[[], bool] | None = None,
    ) -> pb.ForwardResponse:
        return pb.ForwardResponse.FromString(self.answer(request, timeout, wanted, 0))

    def answer(
        self,
        request: pb.ForwardRequest,
        timeout: float | None,
        wanted: Callable[[], bool] | None,
        caller: int,
    ) -> bytes:
        """A serialized `ForwardResponse`."""
        limits = (timeout, request.timeout_ms / 1000 or None)
        seconds = min((limit for limit in limits if limit is not None), default=LONGEST_WAIT)
        call = Call(monotonic() + seconds, request.caller or caller, wanted)
        try:
            with self._slot():
                call.spin = self.in_flight == 1  # polling would take the interpreter from others
                response = self._forward(request, call)
        except Error as error:
            self.metrics.requests.labels(code_of(error).name).inc()
            raise
        self._answered.inc()
        return response

    def status(self) -> dict[str, Any]:
        uncovered = {str(layer): list(experts) for layer, experts in self._uncovered.items()}
        return self.admin.status() | {"ready": self.ready, "uncovered": uncovered}

    def _forward(self, request: pb.ForwardRequest, call: Call) -> bytes:
        started, router = monotonic(), self._serving_router()
        topology = router.routes.topology
        if request.fingerprint:
            check_fingerprint(topology.fingerprint, request.fingerprint)
        batch = check(
            topology.spec,
            request.layer,
            tensors.decode(request.hidden, "hidden"),
            tensors.decode(request.topk_ids, "topk_ids"),
            tensors.decode(request.topk_weights, "topk_weights"),
            None,
        )
        decoded = monotonic()
        router.run(batch, call)
        answered = monotonic()
        response = b"".join(tensors.encode(batch.result(), pb.ForwardResponse.OUTPUT_FIELD_NUMBER))
        spans = decoded - started, answered - decoded, monotonic() - answered
        for stage, seconds in zip(self._stages, spans, strict=True):
            stage.observe(seconds)
        self.metrics.tokens.inc(len(batch.ids))
        return response

    def _serving_router(self) -> Router:
        if self._draining:
            raise Unavailable("this router is draining")
        return self.router

    @contextlib.contextmanager
    def _slot(self) -> Iterator[None]:
        with self._idle:
            if self.in_flight >= self._max_in_flight:
                raise Overloaded(f"the router is at its limit of {self._max_in_flight} requests")
            self.in_flight += 1
        try:
            yield
        finally:
            with self._idle:
                self.in_flight -= 1
                if self._draining:
                    self._idle.notify_all()

    def _listen(self, host: str, port: int, reuse_port: bool) -> int:
        listen(host, port, reuse_port).close()  # gRPC does not say why it could not bind
        address = join(host, port)
        try:
            if self.credentials.cert:
                return self._server.add_secure_port(address, self.credentials.grpc_server())
            return self._server.add_insecure_port(address)
        except RuntimeError:
            raise InvalidRequest(f"cannot listen on {address}; is the port in use?") from None

    def _announce(self) -> None:
        for name in ("", EXPERTS):
            self._health.set(name, self.health)

    def _export(self) -> None:
        metrics = self.metrics
        self._answered = metrics.requests.labels("OK")
        self._stages = [metrics.seconds.labels(stage) for stage in ("decode", "shards", "encode")]
        for cause in ("lost", "silent", "moved"):
            metrics.failovers.labels(cause)
        metrics.in_flight.set_function(lambda: self.in_flight)
        metrics.in_flight_limit.set(self._max_in_flight)
        metrics.uncovered.set_function(lambda: sum(map(len, self._uncovered.values())))
        metrics.shard_up.read = self._shards_up

    def _shards_up(self) -> dict[int, float]:
        if self._topology is None:
            return {}
        up = {t.shard for t in self._router.routes.targets} if self._router else None
        return {
            plan.shard: plan.shard in (self._topology.endpoints if up is None else up)
            for plan in self._topology.placement.shards
        }
