"""The one way that kernels are timed."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence

import torch

Call = Callable[[], object]

REPEATS, ROUNDS = 15, 3
REST_SECONDS = 0.25  # before work that draws enough power to slow a GPU's clock


def _stopwatch(calls: Sequence[Call], device: torch.device) -> Callable[[], float]:
    """Gives the µs of one of `calls`. A GPU replays them as one CUDA graph, as a shard does."""

    def run_all() -> None:
        for call in calls:
            call()

    def host_us() -> float:
        start = time.perf_counter()
        run_all()
        return (time.perf_counter() - start) * 1e6 / len(calls)

    def graph_us() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000 / len(calls)

    run_all()
    if device.type != "cuda":
        return host_us
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_all()
    return graph_us


def median_us(
    contestants: Sequence[Sequence[Call]], device: torch.device, rest: float = 0.0
) -> list[float]:
    """The time of one of each contestant's calls, whose inputs should differ to keep caches cold.

    A GPU's speed depends on what it has just done, so they take turns in rotating order, each
    after `rest` seconds.
    """
    medians: list[list[float]] = [[] for _ in contestants]
    turns = deque(zip((_stopwatch(calls, device) for calls in contestants), medians, strict=True))
    for _ in range(ROUNDS if device.type == "cuda" else 1):
        for stopwatch, own in turns:
            time.sleep(rest)
            own.append(statistics.median(stopwatch() for _ in range(REPEATS)))
        turns.rotate()
    return [statistics.median(own) for own in medians]
