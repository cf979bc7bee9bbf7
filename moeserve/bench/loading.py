"""How fast shards load a checkpoint, all at once, beside just reading its files."""

import multiprocessing
import os
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Barrier
from typing import Any

import torch

from moeserve.bench.service.pool import even_placement
from moeserve.checkpoint.source import Checkpoint
from moeserve.errors import InvalidRequest
from moeserve.kernels.weights import ExpertWeights
from moeserve.shard.loading import Experts, fill
from moeserve.shard.store import open_store
from moeserve.spec.memory import count_slots, slot_bytes
from moeserve.spec.scheme import LAYOUTS
from moeserve.spec.settings import check_shard_count

_READ_BYTES = 8 << 20

Work = Callable[[], int]  # returns the bytes of weights that it keeps on the host


@dataclass(frozen=True)
class Share:
    """One shard's part of the work."""

    checkpoint: Checkpoint
    shard: int
    shards: int
    experts: Experts
    rows: range
    device: str


class _Nowhere:
    """A store that keeps nothing."""

    weight_bytes = 0

    def put(self, layer: int, experts: Sequence[int], weights: ExpertWeights) -> None:
        pass


def measure(
    checkpoint: Checkpoint, shards: int, tp: int, device: str, cold: bool, repeats: int
) -> dict[str, Any]:
    """Each stage's best time, from when all shards start it to when the last one ends.

    `plain` only reads the experts' files, an equal run of them each, into one reused buffer. `read`
    gets typed weights onto the device. `load` also puts them into the shard's store.
    """
    check_shard_count(shards, tp, 1)
    if shards // tp > checkpoint.spec.experts:
        raise InvalidRequest(f"--shards {shards} leaves some without an expert; use fewer")
    paths = checkpoint.download()
    placement = even_placement(checkpoint.spec, shards, tp)
    shares = [
        Share(checkpoint, plan.shard, shards, plan.experts, placement.slices[plan.slice], device)
        for plan in placement.shards
    ]
    seconds: dict[str, float] = {}
    memory: list[tuple[float, float]] = []
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(shards, context) as pool:
        barrier = manager.Barrier(shards)
        for stage in ["load", "read", "plain"] * repeats:
            jobs = [
                pool.submit(_run, stage, share, barrier, paths if cold else []) for share in shares
            ]
            times, peaks, rests = zip(*(job.result() for job in jobs), strict=True)
            seconds[stage] = min(max(times), seconds.get(stage, max(times)))
            if stage == "load":
                memory += zip(peaks, rests, strict=True)
    return {
        "format": checkpoint.stored.format,
        "served_format": checkpoint.spec.format,
        "tensors": len(checkpoint.index),
        "bytes": sum(path.stat().st_size for path in paths),
        "shards": shards,
        "tp": tp,
        "device": device,
        "cold": cold,
        **{f"{stage}_seconds": round(value, 3) for stage, value in seconds.items()},
        "read_ratio": round(seconds["plain"] / seconds["read"], 3),
        "load_ratio": round(seconds["plain"] / seconds["load"], 3),
        # Host memory beyond the weights, in layers of a shard's share: the most, and what stays.
        "peak_layers": round(max(memory)[0], 2),
        "staying_layers": round(max(memory)[1], 2),
    }


def evict(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _run(stage: str, share: Share, barrier: Barrier, evicted: list[Path]) -> tuple[float, ...]:
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // share.shards))
    try:
        work = _prepare(stage, share)
    except BaseException:
        barrier.abort()
        raise
    if barrier.wait() == 0:
        evict(evicted)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _memory("VmRSS")
    barrier.wait()
    start = time.perf_counter()
    kept = work()
    if share.device == "cuda":
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    spec, experts = share.checkpoint.spec, max(map(len, share.experts.values()))
    layer = slot_bytes(spec, LAYOUTS[spec.format], len(share.rows)) * experts
    return seconds, *((_memory(field) - before - kept) / layer for field in ("VmHWM", "VmRSS"))


def _memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0])


def read_plainly(paths: list[Path], part: int, parts: int) -> int:
    """One of `parts` equal runs of each file, into one reused buffer."""
    buffer = memoryview(bytearray(_READ_BYTES))
    for path in paths:
        start, stop = (path.stat().st_size * n // parts for n in (part, part + 1))
        with path.open("rb", buffering=0) as file:
            for at in range(start, stop, _READ_BYTES):
                os.preadv(file.fileno(), [buffer[: stop - at]], at)
    return 0


def _prepare(stage: str, share: Share) -> Work:
    checkpoint, rows, device = share.checkpoint, share.rows, torch.device(share.device)
    if stage == "plain":
        return partial(read_plainly, checkpoint.download(), share.shard, share.shards)
    spec = checkpoint.spec
    slots = count_slots(spec, share.experts)
    store: Any = open_store(spec, len(rows), slots, device) if stage == "load" else _Nowhere()
    # One expert first, since torch loads its own code on first use. The copy keeps the index cold.
    layer, experts = next(iter(share.experts.items()))
    fill(store, replace(checkpoint), {layer: experts[:1]}, rows, device)
    before = store.weight_bytes

    def work() -> int:
        checkpoint.download(share.experts)
        fill(store, checkpoint, share.experts, rows, device)
        return store.weight_bytes - before if share.device == "cpu" else 0

    return work
