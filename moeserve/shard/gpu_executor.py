"""Passes on a GPU: one CUDA graph per program and size, replayed on the shard's own stream."""

from collections.abc import Iterable

import torch
from torch import Tensor

from moeserve.shard.executor import Progress
from moeserve.shard.request import Request
from moeserve.shard.staging import Staging
from moeserve.shard.store import ExpertStore, Program
from moeserve.spec.memory import MAX_PASS_TOKENS
from moeserve.spec.model import ModelSpec

SIZES = (1, 4, 16, 32, 64, 128, 256, 512, 1024, MAX_PASS_TOKENS)  # a pass is padded to the next


class GpuExecutor:
    polled, awake = True, 0.01  # being woken would cost as much as a small pass takes
    threads = 1

    def __init__(
        self,
        spec: ModelSpec,
        store: ExpertStore,
        staging: Tensor,
        device: torch.device,
    ) -> None:
        self._store, self._device = store, device
        self._staging = Staging(spec, staging, device)
        self._stream = torch.cuda.Stream(device, priority=-1)  # ahead of experts being loaded
        self._finished = torch.cuda.Event()
        self._programs: dict[int, Program] = {}  # by layer, as warmed
        # Graphs are never dropped, and neither is anything that they point to.
        self._captured: dict[Program, list[torch.cuda.CUDAGraph]] = {}  # indexed by tokens
        self._graphs: dict[int, list[torch.cuda.CUDAGraph]] = {}  # the same lists, by layer
        self.done = self._finished.query

    def is_warm(self, layers: Iterable[int]) -> bool:
        return all(self._programs.get(layer) == self._store.program(layer) for layer in layers)

    def warm(self, layers: Iterable[int], progress: Progress | None = None) -> None:
        programs = {layer: self._store.program(layer) for layer in layers}
        cold = set(programs.values()) - self._captured.keys()
        torch.cuda.synchronize(self._device)
        for number, program in enumerate(cold):
            graphs: list[torch.cuda.CUDAGraph] = []
            for step, size in enumerate(SIZES, number * len(SIZES) + 1):
                graphs += [self._capture(program, size)] * (size + 1 - len(graphs))
                if progress:
                    progress("warm", step, len(cold) * len(SIZES))
            self._captured[program] = graphs
        self._programs |= programs
        self._graphs |= {layer: self._captured[program] for layer, program in programs.items()}

    def set_threads(self, count: int) -> None:
        pass

    def attach(self) -> None:
        torch.cuda.set_device(self._device)
        torch.cuda.set_stream(self._stream)

    def launch(self, batch: list[Request]) -> None:
        self._graphs[batch[0].layer][self._staging.describe(batch)].replay()
        self._finished.record(self._stream)

    def close(self) -> None:
        self._stream.synchronize()

    def _capture(self, program: Program, size: int) -> torch.cuda.CUDAGraph:
        self._staging.describe([])  # all padding
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            self._staging.run(program, size)  # compiles
            # Other threads may be loading experts, which must not spoil the capture.
            graph.capture_begin(capture_error_mode="thread_local")
            self._staging.run(program, size)
            graph.capture_end()
            graph.replay()  # the first replay uploads the graph
        self._stream.synchronize()
        return graph
