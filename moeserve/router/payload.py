"""Where a batch's rows are sent from, and where the shards' results land."""

import math
import mmap

import numpy as np
import torch
from torch import Tensor

from moeserve.kernels.quant import QuantFP8
from moeserve.router.batch import Batch
from moeserve.router.combine import combine, grouping
from moeserve.router.dispatch import Dispatch, Part
from moeserve.router.link import Rows
from moeserve.wire.tensors import flat

FP8_TOKENS = 32  # below this, quantizing costs a GPU frontend more than the bytes that it saves
_QUANTIZE = QuantFP8("token", power_of_two=True)


class Seats:
    """Room for a chunk's bf16 rows for each shard. Pages cost nothing until they are used.

    A shard on this machine has its window mapped over its seat. So rows are gathered straight into
    the windows, and one call adds up the results where they lie.
    """

    def __init__(self, count: int, tokens: int, hidden: int) -> None:
        self.row_bytes = 2 * hidden
        step = mmap.PAGESIZE // math.gcd(mmap.PAGESIZE, self.row_bytes)
        self.stride = -(-tokens // step) * step  # rows, which fill whole pages
        size = self.stride * self.row_bytes
        memory = memoryview(mmap.mmap(-1, count * size, mmap.MAP_PRIVATE))
        self.memory = [memory[seat * size : (seat + 1) * size] for seat in range(count)]
        self.arrays = list(np.asarray(memory).reshape(count, self.stride, -1))
        self.rows = torch.frombuffer(memory, dtype=torch.bfloat16).view(-1, hidden)


class Buffer:
    """Host memory for a device's bf16 rows, kept from call to call. It only grows."""

    def __init__(self) -> None:
        self._rows = torch.empty(0, 0)

    def fit(self, rows: int, like: Tensor) -> Tensor:
        if len(self._rows) < rows:
            shape = 1 << (rows - 1).bit_length(), like.shape[1]
            self._rows = torch.empty(shape, dtype=torch.bfloat16, pin_memory=like.is_cuda)
        return self._rows


class HostPayload:
    """Rows leave from the caller's tensor where they can. A lone result lands in the caller's."""

    __slots__ = ("_batch", "_dispatch", "_grouping", "_in_place", "_matrix", "_seats", "_source")
    fp8 = False

    def __init__(self, batch: Batch, dispatch: Dispatch, seats: Seats) -> None:
        self._batch, self._dispatch, self._seats = batch, dispatch, seats
        hidden = batch.hidden
        self._in_place = len(dispatch.parts) == 1 and dispatch.rows == len(batch.ids)
        if hidden.dtype is not torch.bfloat16:
            hidden, self._in_place = hidden.bfloat16(), False
        self._source = flat(hidden)
        if dispatch.tokens is not None:
            self._matrix = np.ndarray((len(batch.ids), seats.row_bytes), np.uint8, self._source)

    def outgoing(self, part: Part) -> tuple[bytes, Rows]:
        """The scales of its rows, and the rows."""
        tokens, count = self._dispatch.tokens, part.stop - part.start
        if tokens is None or count == len(self._matrix):
            return b"", self._source
        # A shard answers only once it has read everything, so its result can replace its rows.
        seat = self._seats.arrays[part.target.seat]
        self._matrix.take(tokens[part.start : part.stop], 0, seat[:count], "clip")
        return b"", self._seat(part)

    def prepare(self) -> list[memoryview]:
        """Runs while the shards work. Returns the memory for each part's result."""
        if self._in_place:
            return [flat(self._batch.result())]
        self._grouping = grouping(self._dispatch, len(self._batch.ids), self._seats.stride)
        return [self._seat(part) for part in self._dispatch.parts]

    def finish(self) -> None:
        if not self._in_place:
            batch = self._batch
            batch.deliver(combine(self._seats.rows, *self._grouping, batch.hidden.dtype))

    def _seat(self, part: Part) -> memoryview:
        size = (part.stop - part.start) * self._seats.row_bytes
        return self._seats.memory[part.target.seat][:size]


class DevicePayload:
    """Quantizes, packs and combines on the frontend's GPU; rows cross to the host once each way."""

    def __init__(self, batch: Batch, dispatch: Dispatch, buffer: Buffer, fp8: bool) -> None:
        self._batch, self._dispatch = batch, dispatch
        hidden = batch.hidden.bfloat16()
        self.fp8 = fp8 and len(hidden) >= FP8_TOKENS
        self._scales = None
        if self.fp8:
            hidden, self._scales = _QUANTIZE(hidden)
        rows = hidden.view(torch.uint8)
        if dispatch.tokens is not None:
            tokens = torch.from_numpy(dispatch.tokens).to(rows.device)
            rows = rows.index_select(0, tokens)
            self._scales = None if self._scales is None else self._scales[tokens]
        self._stage(rows, buffer)
        if self._scales is not None:
            self._scales = self._scales.cpu()

    def outgoing(self, part: Part) -> tuple[bytes, Rows]:
        rows = slice(None) if self._dispatch.tokens is None else slice(part.start, part.stop)
        scales = b"" if self._scales is None else self._scales[rows].numpy().tobytes()
        return scales, self._located(rows)

    def prepare(self) -> list[memoryview]:
        dispatch, hidden = self._dispatch, self._batch.hidden
        self._grouping = None
        if len(dispatch.parts) > 1 or dispatch.rows < len(hidden):
            order, starts = grouping(dispatch, len(hidden))
            self._grouping = order.to(hidden.device), starts.to(hidden.device)
        return [self._landing(part) for part in dispatch.parts]

    def finish(self) -> None:
        hidden = self._batch.hidden
        partials = self._partials.to(hidden.device)  # blocks, so the buffer is free afterwards
        if self._grouping:
            self._batch.deliver(combine(partials, *self._grouping, hidden.dtype))
        else:
            self._batch.result().copy_(partials)

    def _located(self, rows: slice) -> Rows:
        return flat(self._outgoing[rows])

    def _landing(self, part: Part) -> memoryview:
        return flat(self._partials[part.start : part.stop])

    def _stage(self, rows: Tensor, buffer: Buffer) -> None:
        results = self._dispatch.rows
        memory = buffer.fit(results + len(rows), self._batch.hidden)
        self._partials = memory[:results]
        staged = memory[results:].view(torch.uint8).flatten()[: rows.numel()].view(rows.shape)
        self._outgoing = staged.copy_(rows)


Payload = HostPayload | DevicePayload
