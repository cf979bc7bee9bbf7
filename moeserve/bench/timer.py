"""The one way that kernels are timed."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

Call = Callable[[], object]


def median_us(calls: Sequence[Call], device: torch.device, repeats: int = 15) -> float:
    """The time of one of `calls`, whose inputs should differ so that caches stay cold.

    On a GPU they are replayed as one CUDA graph, as a shard runs them.
    """

    def run_all() -> None:
        for call in calls:
            call()

    def host_ms() -> float:
        start = time.perf_counter()
        run_all()
        return (time.perf_counter() - start) * 1000

    def graph_ms() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    run_all()
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run_all()
    measure = graph_ms if device.type == "cuda" else host_ms
    return statistics.median(measure() for _ in range(repeats)) * 1000 / len(calls)
