"""Reading the same window of many equal matrices from disk."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from moeserve.checkpoint.files import ModelFiles
from moeserve.checkpoint.index import DTYPES, Entry
from moeserve.errors import CheckpointError

_READERS = 4  # a disk needs several reads in flight to reach its rate
_READER_BYTES = 1 << 20  # less than this is not worth a thread
_SCRATCH_BYTES = 1 << 19  # small enough to stay in a core's cache between the read and the copy


@dataclass(frozen=True)
class Stack:
    """One stored matrix per expert, all of one dtype and shape."""

    files: ModelFiles
    entries: Sequence[Entry]

    def __post_init__(self) -> None:
        first = self.first
        for entry in self.entries:
            if entry.dtype != first.dtype or entry.shape != first.shape:
                raise CheckpointError(
                    f"{entry.name} is {entry.dtype} {list(entry.shape)}, unlike {first.name},"
                    f" which is {first.dtype} {list(first.shape)}"
                )

    @classmethod
    def select(cls, files: ModelFiles, entry: Entry, experts: Sequence[int], count: int) -> "Stack":
        """From a tensor that holds `count` experts, or a single value that they share."""
        if entry.shape in ((), (1,)):
            return cls(files, [entry] * len(experts))
        if entry.shape[0] != count:
            raise CheckpointError(
                f"{entry.name} has shape {list(entry.shape)}, but the config says {count} experts"
            )
        size = entry.size // count
        one = entry._replace(shape=entry.shape[1:], size=size)
        parts = [one._replace(name=f"{one.name}[{e}]", start=one.start + e * size) for e in experts]
        return cls(files, parts)

    @property
    def first(self) -> Entry:
        return self.entries[0]

    def part(self, experts: slice) -> "Stack":
        return replace(self, entries=self.entries[experts])

    def read(self, width: int, rows: range, columns: range) -> Tensor:
        """`[experts, rows, columns]`, taking each matrix to be `width` elements wide."""
        if self.first.dtype not in DTYPES:
            raise CheckpointError(f"{self.first.name} is {self.first.dtype}, which is not served")
        dtype, itemsize = DTYPES[self.first.dtype]
        # numpy asks the kernel for huge pages, which makes filling fresh memory much quicker.
        out = np.empty((len(self.entries), len(rows), len(columns)), f"i{itemsize}")
        whole_rows = len(columns) == width and rows.step == 1

        def fill(positions: range) -> None:
            for name, group in groupby(positions, lambda position: self.entries[position].file):
                path = self.files.path(name)
                try:
                    with open(path, "rb", buffering=0) as stream:
                        file = stream.fileno()
                        for position in group:
                            start = self.entries[position].start + rows.start * width * itemsize
                            if whole_rows:
                                _fill(file, start, out[position])
                            else:
                                _pick(file, start, out[position], width, rows.step, columns)
                except OSError as error:
                    reason = error.strerror or error
                    raise CheckpointError(f"cannot read {path}: {reason}") from error

        readers = min(_READERS, len(out), out.nbytes // _READER_BYTES)
        if readers < 2:
            fill(range(len(out)))
        else:
            edges = [len(out) * reader // readers for reader in range(readers + 1)]
            with ThreadPoolExecutor(readers) as pool:
                list(pool.map(fill, map(range, edges, edges[1:])))
        return torch.from_numpy(out).view(getattr(torch, dtype))


def _fill(file: int, start: int, out: np.ndarray) -> None:
    done = os.preadv(file, [out.data], start)
    while done < out.nbytes:  # one call reads at most 2 GiB
        count = os.preadv(file, [out.data.cast("B")[done:]], start + done)
        if not count:
            raise OSError("it was cut short while being read")
        done += count


def _pick(file: int, start: int, out: np.ndarray, width: int, step: int, columns: range) -> None:
    """Fill `out` with some columns of every `step`-th row."""
    stride = step * width * out.itemsize
    batch = max(1, min(len(out), _SCRATCH_BYTES // stride))
    scratch = np.empty(((batch - 1) * step + 1, width), out.dtype)
    for row in range(0, len(out), batch):
        target = out[row : row + batch]
        source = scratch[: (len(target) - 1) * step + 1]
        _fill(file, start + row * stride, source)
        target[:] = source[::step, columns.start : columns.stop : columns.step]
