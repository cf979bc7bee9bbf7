"""Ten and a hundred times the tokens, experts, layers or clients, through a real CPU service."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import psutil
import torch

import moeserve
from moeserve.bench.checkpoints import write_checkpoint
from moeserve.bench.shapes import Shape, random_batch
from moeserve.bench.timer import median_us
from moeserve.cluster.runtime import connected
from moeserve.spec.scheme import Format

SIZES = 3
_TOP_K, _HIDDEN, _INTERMEDIATE = 3, 384, 160
_SAMPLE_S = 0.005


@dataclass(frozen=True)
class Work:
    """Each client sends `tokens` tokens through every layer."""

    tokens: int = 300
    experts: int = 7
    layers: int = 3
    clients: int = 1


def time_tenfold(axis: str, rounds: int) -> Iterator[dict[str, Any]]:
    """A row for each size of `axis`, a field of `Work`, with its growth over the row before."""
    work = Work()
    before: dict[str, float] = {}
    with connected(None):
        for _ in range(SIZES):
            figures = _measure(work, rounds)
            growth = {f"{name}_growth": figures[name] / before[name] for name in before}
            yield {"case": "tenfold", axis: getattr(work, axis), **figures, **growth}
            work, before = replace(work, **{axis: 10 * getattr(work, axis)}), figures


def _measure(work: Work, rounds: int) -> dict[str, float]:
    shape = Shape(work.experts, _TOP_K, _HIDDEN, _INTERMEDIATE)
    with TemporaryDirectory(prefix="moeserve-") as folder, ExitStack() as stack:
        write_checkpoint(Path(folder), shape, work.layers, Format.FP8_BLOCK)
        start = perf_counter()
        service = stack.enter_context(moeserve.serve(folder, device="cpu", port=0))
        clients = [
            stack.enter_context(moeserve.Client(service.address, "direct", timeout=600))
            for _ in range(work.clients)
        ]
        figures = {"start_s": perf_counter() - start}
        batch = random_batch(clients[0].spec, work.tokens)
        threads = stack.enter_context(ThreadPoolExecutor(work.clients + 1))

        def walk(client: moeserve.Client) -> None:
            for layer in client.spec.layers:
                client.forward(layer, *batch)

        def step() -> None:
            list(threads.map(walk, clients))

        figures["step_ms"] = median_us([step], torch.device("cpu"), rounds) / 1000
        processes = psutil.Process(), psutil.Process(service.status()["shards"][0]["pid"])
        running, peak = threads.submit(step), 0
        while not peak or wait([running], _SAMPLE_S).not_done:
            peak = max(peak, sum(process.memory_info().rss for process in processes))
        running.result()
        return figures | {"mib": peak / 2**20}
