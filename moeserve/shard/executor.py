"""Runs one pass at a time without blocking the shard's loop."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import torch
from torch import Tensor

from moeserve.shard import heap
from moeserve.shard.request import HALF_HASH, Request, Step
from moeserve.shard.store import ExpertStore
from moeserve.spec.memory import is_light
from moeserve.spec.model import ModelSpec

Progress = Callable[[str, int, int], None]  # stage, done, total


class Executor(Protocol):
    polled: bool  # the loop must keep asking `done`, instead of being woken
    awake: float  # seconds for which the loop keeps polling after a pass, expecting the next
    threads: int  # the cores that a pass uses

    def is_warm(self, layers: Iterable[int]) -> bool:
        """Whether these layers can run as the store now holds them."""

    def warm(self, layers: Iterable[int], progress: Progress | None = None) -> None:
        """Make it so. No pass may run meanwhile."""

    def set_threads(self, count: int) -> None: ...

    def attach(self) -> None:
        """Called once, in the thread that will launch passes."""

    def launch(self, batch: list[Request]) -> None:
        """Start replacing each request's rows with its result. They share a layer.

        A request that takes several steps comes alone.
        """

    def done(self) -> bool:
        """Raises if the pass failed."""

    def close(self) -> None: ...


class CpuExecutor:
    """A pass can take seconds, so it runs in a thread while the loop keeps sending heartbeats."""

    polled, awake = False, 0.0

    def __init__(
        self,
        spec: ModelSpec,
        store: ExpertStore,
        staging: Tensor,
        wake: Callable[[], None],
    ) -> None:
        self._spec, self._store, self._wake = spec, store, wake
        self._staging = staging
        self._worker = ThreadPoolExecutor(1, "shard-compute")
        self._running: Future[None] = Future()
        self._carried = torch.empty(0)
        self.set_threads(torch.get_num_threads())

    def is_warm(self, layers: Iterable[int]) -> bool:
        return True

    def warm(self, layers: Iterable[int], progress: Progress | None = None) -> None:
        if progress:
            progress("warm", 1, 1)

    def set_threads(self, count: int) -> None:
        def apply() -> int:  # OpenMP keeps this setting for each thread
            torch.set_num_threads(count)
            return torch.get_num_threads()

        self.threads = self._worker.submit(apply).result()

    def attach(self) -> None:
        heap.reuse_freed()

    def launch(self, batch: list[Request]) -> None:
        self._running = self._worker.submit(self._compute, batch)
        self._running.add_done_callback(lambda _: self._wake())

    def done(self) -> bool:
        if not self._running.done():
            return False
        self._running.result()
        return True

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)

    @torch.inference_mode()
    def _compute(self, batch: list[Request]) -> None:
        if (step := batch[0].step) is Step.FETCH:
            return
        hidden, ids, weights = map(torch.cat, zip(*map(self._unpack, batch), strict=True))
        # Waking other threads would take longer than they save.
        threads = 1 if is_light(self._spec, hidden.shape[0]) else self.threads
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        out = torch.empty_like(hidden)
        layer, ids = batch[0].layer, ids.int()
        if step:
            ids = ids.where((ids * HALF_HASH >> 15 & 1) == step - Step.FIRST_HALF, -1)
        self._store.program(layer)(
            torch.tensor([layer], dtype=torch.int32), hidden, ids, weights, out
        )
        if step is Step.FIRST_HALF:
            self._carried = out
            return
        if step is Step.SECOND_HALF:
            out += self._carried
        for request, result in zip(batch, out.split([r.tokens for r in batch]), strict=True):
            self._rows(request, torch.bfloat16).copy_(result)

    def _unpack(self, request: Request) -> tuple[Tensor, Tensor, Tensor]:
        memory = request.desk.memory if request.desk else self._staging
        body, data = request.body, memory[request.offset :]
        weights = data[: body.scales].view(torch.float32).view(request.tokens, -1)
        ids = data[body.ids : body.ids_end].view(torch.int16).view(request.tokens, -1)
        if not request.fp8:
            return self._rows(request, torch.bfloat16), ids, weights
        scales = data[body.scales : body.ids].view(torch.float32)
        hidden = self._rows(request, torch.float8_e4m3fn).float() * scales[:, None]
        return hidden.bfloat16(), ids, weights

    def _rows(self, request: Request, dtype: torch.dtype) -> Tensor:
        memory = request.home.memory
        size = request.tokens * self._spec.hidden * dtype.itemsize
        return memory[request.rows : request.rows + size].view(dtype).view(request.tokens, -1)
