"""Reading the same window of many equal matrices from disk."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moeserve.checkpoint.index import DTYPES, Entry, TensorIndex
from moeserve.errors import CheckpointError

_SCRATCH_BYTES = 1 << 19  # small enough to stay in a core's cache between the read and the copy


@dataclass(frozen=True)
class Stack:
    """One stored matrix per expert, all of one dtype and shape."""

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
    def select(cls, entry: Entry, experts: Sequence[int], count: int) -> "Stack":
        """From a tensor that holds `count` experts, or a single value that they share."""
        if entry.shape in ((), (1,)):
            return cls([entry] * len(experts))
        if entry.shape[0] != count:
            raise CheckpointError(
                f"{entry.name} has shape {list(entry.shape)}, but the config says {count} experts"
            )
        size = entry.size // count
        one = entry._replace(shape=entry.shape[1:], size=size)
        parts = [one._replace(name=f"{one.name}[{e}]", start=one.start + e * size) for e in experts]
        return cls(parts)

    @property
    def first(self) -> Entry:
        return self.entries[0]

    def part(self, experts: slice) -> "Stack":
        return Stack(self.entries[experts])


class _Window(NamedTuple):
    width: int  # elements in a stored row
    step: int  # between the rows that are wanted
    columns: range


class Sweep:
    """Reads that are made together, in the files' own order.

    An expert's three projections are neighbours on disk. Read apart, they defeat the system's
    read-ahead, and a disk gives half its rate.
    """

    def __init__(self) -> None:
        self.pieces: list[tuple[str, int, np.ndarray, _Window | None]] = []

    def add(self, stack: Stack, width: int, rows: range, columns: range) -> Tensor:
        """`[experts, rows, columns]` of matrices `width` wide. It is filled when the sweep ends."""
        first = stack.first
        if first.dtype not in DTYPES:
            raise CheckpointError(f"{first.name} is {first.dtype}, which is not served")
        dtype, itemsize = DTYPES[first.dtype]
        # numpy asks the kernel for huge pages, which makes filling fresh memory much quicker.
        out = np.empty((len(stack.entries), len(rows), len(columns)), f"i{itemsize}")
        whole_rows = len(columns) == width and rows.step == 1
        window = None if whole_rows else _Window(width, rows.step, columns)
        skipped = rows.start * width * itemsize
        for entry, matrix in zip(stack.entries, out, strict=True):
            self.pieces.append((entry.file, entry.start + skipped, matrix, window))
        return torch.from_numpy(out).view(getattr(torch, dtype))


@contextmanager
def sweep(index: TensorIndex) -> Iterator[Sweep]:
    yield (planned := Sweep())
    for name, pieces in groupby(sorted(planned.pieces, key=itemgetter(0, 1)), itemgetter(0)):
        path = index.files.path(name)
        try:
            with open(path, "rb", buffering=0) as stream:
                for _, start, out, window in pieces:
                    if window is None:
                        _fill(stream.fileno(), start, out)
                    else:
                        _pick(stream.fileno(), start, out, *window)
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror or error}") from error
        index.check_unchanged(name)
    planned.pieces.clear()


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
