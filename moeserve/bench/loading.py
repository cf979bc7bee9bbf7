"""How fast shards load a checkpoint, all at once, beside just reading its files."""

import json
import multiprocessing
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Barrier
from typing import Any

import torch
from safetensors.torch import save_file

from moeserve.bench.shapes import Shape, random_matrix
from moeserve.checkpoint.index import INDEX
from moeserve.checkpoint.source import Checkpoint
from moeserve.errors import InvalidRequest
from moeserve.shard.store import ExpertStore, open_store
from moeserve.spec.families import FAMILIES
from moeserve.spec.memory import even_slots, slot_bytes
from moeserve.spec.placement import split_rows
from moeserve.spec.scheme import LAYOUTS, Format
from moeserve.spec.settings import check_shard_count

DECLARATIONS = {
    Format.FP8_BLOCK: {"quant_method": "fp8", "weight_block_size": [128, 128]},
    Format.MXFP8: {"quant_method": "mxfp8"},
    Format.BF16: None,
}
_FAMILY = "qwen3_moe"
_READ_BYTES = 8 << 20

Work = Callable[[], int]  # returns the bytes of weights that it keeps on the host


@dataclass(frozen=True)
class Share:
    """One shard's part of the work."""

    checkpoint: Checkpoint
    shard: int
    shards: int
    tp: int
    device: str

    @property
    def rows(self) -> range:
        return split_rows(self.checkpoint.spec.intermediate, self.tp)[self.shard % self.tp]

    @property
    def experts(self) -> range:
        return range(self.checkpoint.spec.experts)[self.shard // self.tp :: self.shards // self.tp]


def write_checkpoint(folder: Path, shape: Shape, layers: int, format: Format) -> None:
    """Copies of one random expert, with a tensor per projection and a file per layer."""
    hidden, inner = shape.hidden, shape.intermediate
    sizes = (inner, hidden), (inner, hidden), (hidden, inner)
    tensors = {}
    for name, size in zip(FAMILIES[_FAMILY].projections, sizes, strict=True):
        matrix = random_matrix(LAYOUTS[format], 1, *size, "cpu")[0]
        for expert in range(shape.experts):
            tensors[f"{expert}.{name}.weight"] = matrix.values.clone()
            if matrix.scales is not None:
                tensors[f"{expert}.{name}.weight_scale_inv"] = matrix.scales.clone()
    weight_map: dict[str, str] = {}
    for layer in range(layers):
        named = {f"model.layers.{layer}.mlp.experts.{key}": each for key, each in tensors.items()}
        save_file(named, folder / f"layer-{layer}.safetensors")
        weight_map |= dict.fromkeys(named, f"layer-{layer}.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    config = {
        "model_type": _FAMILY,
        "num_hidden_layers": layers,
        "num_experts": shape.experts,
        "num_experts_per_tok": shape.top_k,
        "hidden_size": hidden,
        "moe_intermediate_size": inner,
        "quantization_config": DECLARATIONS[format],
    }
    (folder / "config.json").write_text(json.dumps(config))


def measure(
    checkpoint: Checkpoint, shards: int, tp: int, device: str, cold: bool, repeats: int
) -> dict[str, Any]:
    """Each stage's best time, from when all shards start it to when the last one ends.

    `plain` only reads the experts' files, an equal run of them each, into one reused buffer. `read`
    gets typed weights onto the device. `load` also puts them into the shard's store.
    """
    check_shard_count(shards, tp, 1)
    split_rows(checkpoint.spec.intermediate, tp)
    if shards // tp > checkpoint.spec.experts:
        raise InvalidRequest(f"--shards {shards} leaves some without an expert; use fewer")
    paths = checkpoint.download()
    shares = [Share(checkpoint, shard, shards, tp, device) for shard in range(shards)]
    seconds: dict[str, float] = {}
    peak_layers = 0.0
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(shards, context) as pool:
        barrier = manager.Barrier(shards)
        for stage in ["load", "read", "plain"] * repeats:
            jobs = [
                pool.submit(_run, stage, share, barrier, paths if cold else []) for share in shares
            ]
            times, peaks = zip(*(job.result() for job in jobs), strict=True)
            seconds[stage] = min(max(times), seconds.get(stage, max(times)))
            peak_layers = max(peak_layers, *peaks) if stage == "load" else peak_layers
    return {
        "format": checkpoint.stored.format,
        "served_format": checkpoint.spec.format,
        "tensors": len(checkpoint.index.file_of),
        "bytes": sum(path.stat().st_size for path in paths),
        "shards": shards,
        "tp": tp,
        "device": device,
        "cold": cold,
        **{f"{stage}_seconds": round(value, 3) for stage, value in seconds.items()},
        "read_ratio": round(seconds["plain"] / seconds["read"], 3),
        "load_ratio": round(seconds["plain"] / seconds["load"], 3),
        "peak_layers": round(peak_layers, 2),  # host memory beyond what is kept, in own layers
    }


def _evict(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _run(stage: str, share: Share, barrier: Barrier, evicted: list[Path]) -> tuple[float, float]:
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // share.shards))
    try:
        work = _STAGES[stage](share)
    except BaseException:
        barrier.abort()
        raise
    if barrier.wait() == 0:
        _evict(evicted)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _peak_bytes()
    barrier.wait()
    start = time.perf_counter()
    kept = work()
    if share.device == "cuda":
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    spec = share.checkpoint.spec
    layer = slot_bytes(spec, LAYOUTS[spec.format], len(share.rows)) * len(share.experts)
    return seconds, (_peak_bytes() - before - kept) / layer


def _peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())[0])


def _plain(share: Share) -> Work:
    paths, buffer = share.checkpoint.download(), memoryview(bytearray(_READ_BYTES))

    def work() -> int:
        for path in paths:
            size = path.stat().st_size
            start, stop = (size * n // share.shards for n in (share.shard, share.shard + 1))
            with path.open("rb", buffering=0) as file:
                for at in range(start, stop, _READ_BYTES):
                    os.preadv(file.fileno(), [buffer[: stop - at]], at)
        return 0

    return work


def _read(share: Share, store: ExpertStore | None = None) -> Work:
    def load(checkpoint: Checkpoint, layer: int, experts: range) -> None:
        weights = checkpoint.read(layer, experts, share.rows, share.device)
        if store:
            store.put(layer, experts, weights)

    def work() -> int:
        for layer in share.checkpoint.spec.layers:
            load(share.checkpoint, layer, share.experts)
        return store.weight_bytes if store and share.device == "cpu" else 0

    # One expert first, since torch loads its own code on first use. The copy keeps the index cold.
    load(replace(share.checkpoint), min(share.checkpoint.spec.layers), share.experts[:1])
    return work


def _load(share: Share) -> Work:
    spec = share.checkpoint.spec
    slots = even_slots(spec, share.shards, share.tp)
    slots = {layout: count + len(spec.layers) for layout, count in slots.items()}  # uneven shares
    return _read(share, open_store(spec, len(share.rows), slots, torch.device(share.device)))


_STAGES: dict[str, Callable[[Share], Work]] = {"plain": _plain, "read": _read, "load": _load}
