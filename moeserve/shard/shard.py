"""A shard: loads slices of experts onto a device, and answers for them on a socket."""

import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import Any

import numpy as np
import torch

from moeserve.errors import InvalidRequest, Unavailable
from moeserve.metrics import MetricsServer, ShardMetrics
from moeserve.shard.executor import CpuExecutor, Executor, Progress
from moeserve.shard.holdings import Holdings
from moeserve.shard.loading import Experts, Source, fill
from moeserve.shard.server import Limits, Server, Waker
from moeserve.shard.store import ExpertStore, open_store
from moeserve.spec.model import ModelSpec
from moeserve.spec.scheme import Layout
from moeserve.wire.address import bind, is_loopback, join, listen
from moeserve.wire.arena import Arena
from moeserve.wire.credentials import Credentials
from moeserve.wire.nixl import Nixl

log = logging.getLogger(__name__)


def _exit(error: BaseException) -> None:
    os._exit(1)  # a CUDA context cannot recover, and only a new process is sure to be right


class Shard:
    def __init__(
        self,
        source: Source,
        rows: range,
        slots: Mapping[Layout, int],
        device: str | torch.device,
        credentials: Credentials = Credentials(),  # noqa: B008
        host: str = "127.0.0.1",
        port: int | range = 0,
        metrics_port: int | range | None = None,
        nixl: bool = False,
        limits: Limits = Limits(),  # noqa: B008
        on_fatal: Callable[[BaseException], None] | None = None,
    ) -> None:
        credentials.check_listener(host)
        self._source, self._rows, self._on_fatal = source, rows, on_fatal or _exit
        self._host, self._port = host, port
        device = torch.device(device)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self._device = device
        self.address = ""
        self.metrics = ShardMetrics()
        self._moving = threading.Lock()
        self._thread: threading.Thread | None = None
        self._stopping = False
        self._compiles = 0

        spec = source.spec
        self._store = self._open_store(spec, slots)
        self._holdings = Holdings(spec)
        self._arena = Arena(limits.queue_bytes, torch.device("cpu"), pinned=device.type == "cuda")
        self._waker = Waker()
        far = Nixl(device, credentials, is_loopback(host)) if nixl else None
        self._executor = self._open_executor(spec)
        self._server = Server(
            *(spec, source.fingerprint, rows, credentials, limits, self._holdings),
            *(self._arena, far, self._executor, self._waker, self.metrics),
        )
        self._export(limits)
        self._http = None
        if metrics_port is not None:
            self._http = MetricsServer(
                self.metrics.registry, lambda: self.ready, host, metrics_port
            )
        self.metrics_port = self._http and self._http.port

    @property
    def ready(self) -> bool:
        return bool(self._thread and self._thread.is_alive()) and not self._stopping

    def start(self, experts: Experts, progress: Progress | None = None) -> str:
        """Load, warm, and only then listen. Returns HOST:PORT."""
        fill(self._store, self._source, experts, self._rows, self._device, progress=progress)
        self._executor.warm(self._source.spec.layers, progress)
        for layer, ids in experts.items():
            self._holdings.mark(layer, ids, True)
        if self._device.type == "cuda":
            from triton import knobs

            knobs.compilation.listener = self._count_compile
        listener = bind(self._host, self._port, lambda port: listen(self._host, port))
        self.address = join(self._host, listener.getsockname()[1])
        self._thread = threading.Thread(
            target=self._serve, args=(listener,), name="shard", daemon=True
        )
        self._thread.start()
        return self.address

    def add(self, experts: Experts) -> None:
        """Load more experts while serving. All are served on return; none is if this raises."""
        with self._moving:
            new = self._among(experts, held=False)
            try:
                # On one thread, which leaves the interpreter to the requests.
                fill(self._store, self._source, new, self._rows, self._device, readers=1)
            except BaseException:
                for layer, ids in new.items():
                    self._store.drop(layer, ids)
                raise
            if not self._executor.is_warm(new):
                self._between_passes(lambda: self._executor.warm(new))
            for layer, ids in new.items():
                self._holdings.mark(layer, ids, True)

    def drop(self, experts: Experts) -> None:
        """Redirect new requests for these experts at once; free them once older ones are done."""
        with self._moving:
            old = self._among(experts, held=True)
            for layer, ids in old.items():
                self._holdings.mark(layer, ids, False)
            admitted = self._between_passes(lambda: set(self._server.open))
            while any(request in self._server.open for request in admitted) and self.ready:
                time.sleep(0.002)
            for layer, ids in old.items():
                self._store.drop(layer, ids)

    def set_threads(self, count: int) -> None:
        """The cores that a CPU shard computes on, from its next pass."""
        self._executor.set_threads(count)

    def experts(self) -> dict[int, tuple[int, ...]]:
        return {layer: self._holdings.experts(layer) for layer in self._source.spec.layers}

    def load(self) -> dict[int, np.ndarray]:
        """By layer, the tokens that each expert has computed here, `[E]` int64."""
        return self._holdings.load()

    def stats(self) -> dict[str, Any]:
        server = self._server
        return {
            "tokens": server.tokens,
            "requests": server.requests,
            "passes": server.passes,
            "compute_seconds": server.compute_seconds,
            "queued": server.scheduler.queued,
            "in_flight": len(server.open),
            "queue_bytes": self._arena.used,
            "connections": len(server.members),
            "weight_bytes": self._store.weight_bytes,
            "scratch_bytes": self._store.scratch_bytes,
            "threads": self._executor.threads,
            "compiles_after_ready": self._compiles,
        }

    def stop(self, grace: float = 5.0) -> None:
        if self._stopping:
            return
        self._stopping = True
        if self._thread:
            self._server.stop(grace)
            self._thread.join()
        self._executor.close()
        self._waker.close()
        if self._http:
            self._http.close()

    def _open_store(self, spec: ModelSpec, slots: Mapping[Layout, int]) -> ExpertStore:
        return open_store(spec, len(self._rows), slots, self._device)

    def _open_executor(self, spec: ModelSpec) -> Executor:
        if self._device.type != "cuda":
            return CpuExecutor(spec, self._store, self._arena.memory, self._waker)
        from moeserve.shard.gpu_executor import GpuExecutor

        return GpuExecutor(spec, self._store, self._arena.memory, self._device)

    def _serve(self, listener: Any) -> None:
        try:
            self._server.run(listener)
        except BaseException as error:
            log.critical("the shard at %s ends: %s", self.address, error, exc_info=True)
            self._on_fatal(error)

    def _between_passes(self, function: Callable[[], Any]) -> Any:
        future: Future[Any] = self._server.between_passes(function)
        while not wait([future], 0.1).done:
            if not self.ready:
                raise Unavailable("the shard is not serving")
        return future.result()

    def _among(self, experts: Experts, held: bool) -> dict[int, list[int]]:
        spec, chosen = self._source.spec, {}
        for layer, ids in experts.items():
            if layer not in spec.layers or not all(0 <= e < spec.experts for e in ids):
                raise InvalidRequest(f"the model has no experts {list(ids)} in layer {layer}")
            have = set(self._holdings.experts(layer))
            if some := sorted(set(ids) & have if held else set(ids) - have):
                chosen[layer] = some
        return chosen

    def _count_compile(self, *args: object, **kwargs: object) -> None:
        self._compiles += 1
        self.metrics.compiles.inc()

    def _export(self, limits: Limits) -> None:
        metrics, server, store, device = self.metrics, self._server, self._store, self._device
        metrics.queued.set_function(lambda: server.scheduler.queued)
        metrics.queue_bytes.set_function(lambda: self._arena.used)
        metrics.queue_limit.set(limits.queue_bytes)
        metrics.connections.set_function(lambda: len(server.members))
        metrics.memory.labels("weights").set_function(lambda: store.weight_bytes)
        metrics.memory.labels("scratch").set_function(lambda: store.scratch_bytes)
        if device.type == "cuda":
            total = torch.cuda.mem_get_info(device)[1]
            metrics.memory.labels("device_total").set(total)
            metrics.memory.labels("device_used").set_function(
                lambda: total - torch.cuda.mem_get_info(device)[0]
            )
        metrics.layer_tokens.read = lambda: {n: int(c.sum()) for n, c in self.load().items()}
        metrics.expert_tokens.read = lambda: {
            expert: count
            for expert, count in enumerate(np.sum(list(self.load().values()), 0).tolist())
            if count
        }
