"""Which experts a shard answers for, and how many tokens each has been sent."""

import threading
from collections.abc import Iterable

import numpy as np

from moeserve.errors import InvalidRequest
from moeserve.spec.model import ModelSpec
from moeserve.wire.status import Moved

_FOLD_BYTES = 8 << 10  # counting costs less per id when many are counted at once


class Holdings:
    def __init__(self, spec: ModelSpec) -> None:
        self._experts = spec.experts
        # Indexed by an id's 16 bits, so that any bytes can be looked up. -1 is the last.
        self._held = {layer: np.zeros(1 << 16, bool) for layer in spec.layers}
        for held in self._held.values():
            held[-1] = True
        self._load = {layer: np.zeros(spec.experts, np.int64) for layer in spec.layers}
        self._uncounted = {layer: bytearray() for layer in spec.layers}
        self._lock = threading.Lock()

    def mark(self, layer: int, experts: Iterable[int], held: bool) -> None:
        self._held[layer][list(experts)] = held

    def experts(self, layer: int) -> tuple[int, ...]:
        return tuple(np.flatnonzero(self._held[layer][: self._experts]).tolist())

    def check(self, layer: int, ids: np.ndarray) -> None:
        """A store would silently skip an expert that it lacks. `ids` is uint16."""
        held = self._held[layer].take(ids)
        if 0 in held.tobytes():
            expert = int(ids[~held].max())
            if expert >= self._experts:
                raise InvalidRequest(f"an expert id is outside -1 to {self._experts - 1}")
            raise Moved(f"expert {expert} of layer {layer} is not on this shard")

    def count(self, layer: int, ids: bytes) -> None:
        with self._lock:
            uncounted = self._uncounted[layer]
            uncounted += ids
            if len(uncounted) > _FOLD_BYTES:
                self._fold(layer)

    def load(self) -> dict[int, np.ndarray]:
        load = {}
        for layer, counts in self._load.items():
            with self._lock:
                self._fold(layer)
                load[layer] = counts.copy()
        return load

    def _fold(self, layer: int) -> None:
        ids = np.frombuffer(bytes(self._uncounted[layer]), np.int16)
        self._load[layer] += np.bincount(ids[ids >= 0], minlength=self._experts)
        self._uncounted[layer].clear()
