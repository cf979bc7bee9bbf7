"""Ten and a hundred times the tokens, experts, layers or clients, through a real CPU service."""

import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from timeit import timeit
from typing import Any

import psutil

import moeserve
from moeserve.bench.checkpoints import write_checkpoint
from moeserve.bench.shapes import Shape, random_batch
from moeserve.cluster.runtime import connected
from moeserve.spec.scheme import Format

SIZES = 3
_TOP_K, _HIDDEN, _INTERMEDIATE = 3, 384, 160
_SAMPLE_S = 0.005

Step = Callable[[], object]
Figures = dict[str, float]


@dataclass(frozen=True)
class Work:
    """Each client sends `tokens` tokens through every layer."""

    tokens: int = 300
    experts: int = 7
    layers: int = 3
    clients: int = 1


def time_tenfold(axis: str, rounds: int) -> Iterator[dict[str, Any]]:
    """A row for each size of `axis`, a field of `Work`, with its growth over the row before."""
    sizes = [getattr(Work, axis) * 10**power for power in range(SIZES)]
    with ExitStack() as stack:
        steps, rows = zip(
            *(_start(replace(Work(), **{axis: size}), stack) for size in sizes), strict=True
        )
        # The sizes take turns at equal amounts of work, which spreads the machine's noise over all.
        turns = [(step, sizes[-1] // size) for step, size in zip(steps, sizes, strict=True)]
        times = [[timeit(step, number=n) / n for step, n in turns] for _ in range(rounds)]
    before: Figures = {}
    for size, figures, seconds in zip(sizes, rows, zip(*times, strict=True), strict=True):
        figures["step_ms"] = statistics.median(seconds) * 1000
        growth = {f"{name}_growth": figures[name] / before[name] for name in before}
        yield {"case": "tenfold", axis: size, **figures, **growth}
        before = figures


def _start(work: Work, stack: ExitStack) -> tuple[Step, Figures]:
    folder = Path(stack.enter_context(TemporaryDirectory(prefix="moeserve-")))
    shape = Shape(work.experts, _TOP_K, _HIDDEN, _INTERMEDIATE)
    write_checkpoint(folder, shape, work.layers, Format.FP8_BLOCK)
    stack.enter_context(connected(None))
    start = perf_counter()
    service = stack.enter_context(moeserve.serve(folder, device="cpu", port=0))
    clients = [
        stack.enter_context(moeserve.Client(service.address, "direct", timeout=600))
        for _ in range(work.clients)
    ]
    start_s = perf_counter() - start
    batch = random_batch(clients[0].spec, work.tokens)
    threads = stack.enter_context(ThreadPoolExecutor(work.clients + 1))

    def walk(client: moeserve.Client) -> None:
        for layer in client.spec.layers:
            client.forward(layer, *batch)

    def step() -> None:
        list(threads.map(walk, clients))

    step()
    processes = psutil.Process(), psutil.Process(service.status()["shards"][0]["pid"])
    running, peak = threads.submit(step), 0
    while not peak or wait([running], _SAMPLE_S).not_done:
        peak = max(peak, sum(process.memory_info().rss for process in processes))
    running.result()
    return step, {"start_s": start_s, "mib": peak / 2**20}
