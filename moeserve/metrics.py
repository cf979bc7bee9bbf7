"""Every Prometheus metric, and the HTTP endpoint that serves them.

A router has at most a few dozen series, plus one per shard. A shard has a few dozen, plus one per
expert id and one per layer. No label takes its value from a request.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moeserve.wire.address import bind, listen

SECONDS = (50e-6, 100e-6, 200e-6, 400e-6, 800e-6, 0.002, 0.005, 0.02, 0.1, 0.5, 2, 10)
TOKENS = (1, 4, 16, 32, 64, 128, 256, 512, 1024, 2048)
REQUESTS = (1, 2, 4, 8, 16, 32)
DROPS = (
    "cancelled",
    "overloaded",
    "moved",
    "invalid",
    "unauthenticated",
    "wrong_model",
    "unavailable",
)


class _Family(Collector):
    """Series with one label, whose values are read at each scrape."""

    def __init__(
        self,
        kind: type[CounterMetricFamily | GaugeMetricFamily],
        name: str,
        text: str,
        label: str,
        registry: CollectorRegistry,
    ) -> None:
        self._empty = lambda: kind(name, text, labels=[label])
        self.read: Callable[[], Mapping[int, float]] = dict
        registry.register(self)

    def describe(self) -> Iterable[Metric]:
        return [self._empty()]

    def collect(self) -> Iterator[Metric]:
        family = self._empty()
        for key, value in self.read().items():
            family.add_metric([str(key)], value)
        yield family


class _Metrics:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"{self._prefix}_{name}", text, labels, registry=self.registry)

    def _gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return Gauge(f"{self._prefix}_{name}", text, labels, registry=self.registry)

    def _histogram(self, name: str, text: str, buckets: Iterable[float], *labels: str) -> Histogram:
        return Histogram(
            f"{self._prefix}_{name}", text, labels, registry=self.registry, buckets=tuple(buckets)
        )

    def _family(
        self, kind: type[CounterMetricFamily | GaugeMetricFamily], name: str, text: str, label: str
    ) -> _Family:
        return _Family(kind, f"{self._prefix}_{name}", text, label, self.registry)


class RouterMetrics(_Metrics):
    """Calls on the direct route bypass routers, and show only in the shards' metrics."""

    def __init__(self) -> None:
        super().__init__("moeserve_router")
        self.requests = self._counter("requests", "Forward requests, by gRPC status.", "code")
        self.tokens = self._counter("tokens", "Tokens answered.")
        self.seconds = self._histogram(
            "seconds", "A request's time in each stage: decode, shards, encode.", SECONDS, "stage"
        )
        self.failovers = self._counter(
            "failovers", "Batches sent again, by cause: lost, silent, moved.", "cause"
        )
        self.in_flight = self._gauge("in_flight", "Requests being answered.")
        self.in_flight_limit = self._gauge("in_flight_limit", "Requests beyond this are refused.")
        self.uncovered = self._gauge(
            "uncovered_experts", "(layer, expert) pairs that no serving shard holds."
        )
        self.shard_up = self._family(
            GaugeMetricFamily, "shard_up", "1 if a placed shard serves and answers.", "shard"
        )


class ShardMetrics(_Metrics):
    def __init__(self) -> None:
        super().__init__("moeserve_shard")
        self.seconds = self._histogram(
            "seconds",
            "A pass's time in each stage: queue (its oldest request's), compute.",
            SECONDS,
            "stage",
        )
        self.batch_tokens = self._histogram("batch_tokens", "Tokens merged into a pass.", TOKENS)
        self.batch_requests = self._histogram(
            "batch_requests", "Requests merged into a pass.", REQUESTS
        )
        self.dropped = self._counter(
            "dropped",
            f"Requests and connections that got no result, by cause: {', '.join(DROPS)}.",
            "cause",
        )
        for cause in DROPS:  # Prometheus cannot see a rise from a series that was not there
            self.dropped.labels(cause)
        self.queued = self._gauge("queued_requests", "Requests waiting for a pass.")
        self.queue_bytes = self._gauge("queue_bytes", "Staging memory held by requests.")
        self.queue_limit = self._gauge("queue_limit_bytes", "Requests beyond this are refused.")
        self.connections = self._gauge("connections", "Authenticated connections.")
        self.compiles = self._counter(
            "compiles_after_ready", "Kernels compiled or loaded since the shard became ready."
        )
        self.memory = self._gauge(
            "memory_bytes",
            "Memory by use: weights, scratch, and on a GPU device_used and device_total.",
            "use",
        )
        self.expert_tokens = self._family(
            CounterMetricFamily, "expert_tokens", "Tokens by expert id, over all layers.", "expert"
        )
        self.layer_tokens = self._family(
            CounterMetricFamily, "layer_tokens", "(token, expert) pairs by layer.", "layer"
        )


class MetricsServer:
    """`GET /metrics`, and `GET /ready` for probes that cannot speak TLS. Plain HTTP."""

    def __init__(
        self, registry: CollectorRegistry, ready: Callable[[], bool], host: str, port: int | range
    ) -> None:
        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                status, body = HTTPStatus.NOT_FOUND, b""
                path = self.path.partition("?")[0]
                if path == "/metrics":
                    status, body = HTTPStatus.OK, generate_latest(registry)
                elif path == "/ready":
                    status = HTTPStatus.OK if ready() else HTTPStatus.SERVICE_UNAVAILABLE
                self.send_response(status)
                self.send_header("Content-Type", CONTENT_TYPE_LATEST)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, format: str, *args: object) -> None:
                pass

        listener = bind(host, port, lambda port: listen(host, port))
        self.port: int = listener.getsockname()[1]
        self._server = ThreadingHTTPServer((host, self.port), Handler, bind_and_activate=False)
        self._server.socket.close()
        self._server.socket = listener
        threading.Thread(target=self._server.serve_forever, name="metrics", daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
