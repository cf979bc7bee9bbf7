"""Fills a store from a source, keeping the disk busy and little in between."""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Protocol

import torch

from moeserve.kernels.weights import ExpertWeights
from moeserve.shard import heap
from moeserve.shard.executor import Progress
from moeserve.shard.store import ExpertStore
from moeserve.spec.model import ModelSpec

Experts = Mapping[int, Sequence[int]]  # by layer

_READERS = 3  # layers at a time: while one reader converts, the others keep the disk busy
_BATCHES = 16  # in a layer, on a CPU, where converting takes several times a batch's memory
# The most in a batch. Storing one makes a GPU's host wait many times, so there they are large.
_BATCH_WEIGHTS = {"cpu": 32 << 20, "cuda": 128 << 20}


class Source(Protocol):
    """Where weights come from, such as a `Checkpoint`. Several threads may read at once."""

    @property
    def spec(self) -> ModelSpec: ...

    @property
    def fingerprint(self) -> str: ...

    def read(
        self, layer: int, experts: Sequence[int], rows: range, device: torch.device
    ) -> ExpertWeights: ...


def fill(
    store: ExpertStore,
    source: Source,
    experts: Experts,
    rows: range,
    device: torch.device,
    readers: int = _READERS,
    progress: Progress | None = None,
) -> None:
    """Each reader goes through a layer in order, which a disk serves best, a batch at a time."""
    stop = threading.Event()
    most = _BATCH_WEIGHTS[device.type] // (3 * source.spec.hidden * len(rows))

    def load_layer(layer: int, ids: Sequence[int]) -> None:
        size = max(1, min(most, len(ids) // _BATCHES if device.type == "cpu" else len(ids)))
        for start in range(0, len(ids), size):
            if stop.is_set():
                return
            batch = ids[start : start + size]
            putting.submit(
                store.put, layer, batch, source.read(layer, batch, rows, device)
            ).result()

    # A store takes one `put` at a time.
    with ThreadPoolExecutor(1, "store") as putting, ThreadPoolExecutor(readers, "read") as reading:
        try:
            layers = [reading.submit(load_layer, *each) for each in experts.items()]
            for done, layer in enumerate(as_completed(layers), 1):
                layer.result()
                heap.release_freed()
                if progress:
                    progress("load", done, len(layers))
        finally:
            stop.set()
