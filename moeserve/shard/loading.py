"""Fills a store from a source, keeping the disk busy and little in between."""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Protocol

import torch

from moeserve.kernels.weights import ExpertWeights
from moeserve.shard.executor import Progress
from moeserve.shard.store import ExpertStore
from moeserve.spec.model import ModelSpec

Experts = Mapping[int, Sequence[int]]  # by layer

READERS = 3  # layers at a time: while one reader converts, the others keep the disk busy
_BATCHES = 5  # in a layer, at least. Even in 16 bits, the readers then hold about one layer.
_BATCH_WEIGHTS = 32 << 20


class Source(Protocol):
    """Where weights come from, such as a `Checkpoint`. Several threads may read at once."""

    @property
    def spec(self) -> ModelSpec: ...

    @property
    def fingerprint(self) -> str: ...

    def read(
        self, layer: int, experts: Sequence[int], rows: range, device: torch.device
    ) -> ExpertWeights: ...


def load(
    source: Source,
    store: ExpertStore,
    experts: Experts,
    rows: range,
    device: torch.device,
    readers: int = READERS,
    progress: Progress | None = None,
) -> None:
    """Each reader goes through a layer in order, which a disk serves best, a batch at a time."""
    putting, stop = threading.Lock(), threading.Event()
    most = _BATCH_WEIGHTS // (3 * source.spec.hidden * len(rows))

    def load_layer(layer: int, ids: Sequence[int]) -> None:
        size = max(1, min(len(ids) // _BATCHES, most))
        for start in range(0, len(ids), size):
            if stop.is_set():
                return
            batch = ids[start : start + size]
            weights = source.read(layer, batch, rows, device)
            with putting:
                store.put(layer, batch, weights)
            del weights

    with ThreadPoolExecutor(readers, "load") as pool:
        try:
            layers = [pool.submit(load_layer, *each) for each in experts.items()]
            for done, layer in enumerate(as_completed(layers), 1):
                layer.result()
                if progress:
                    progress("load", done, len(layers))
        finally:
            stop.set()
