"""Where a batch's rows are sent from, and where the shards' results land."""

import numpy as np
import torch
from torch import Tensor

from moeserve.kernels.quant import QuantFP8
from moeserve.router.batch import Batch
from moeserve.router.combine import combine, grouping
from moeserve.router.dispatch import Dispatch
from moeserve.router.link import Rows
from moeserve.wire.tensors import raw

FP8_TOKENS = 32  # below this, quantizing costs a GPU frontend more than the bytes that it saves
_QUANTIZE = QuantFP8("token", power_of_two=True)


class Buffer:
    """Host memory for bf16 rows, kept from call to call. It only grows."""

    def __init__(self, pinned: bool) -> None:
        self._pinned = pinned
        self.rows = torch.empty(0, 0)
        self.array = np.empty((0, 0), np.uint8)  # the same memory

    def fit(self, rows: int, width: int) -> "Buffer":
        if len(self.array) < rows:
            self.rows = torch.empty(
                1 << (rows - 1).bit_length(), width, dtype=torch.bfloat16, pin_memory=self._pinned
            )
            self.array = raw(self.rows)
        return self


class HostPayload:
    """Rows leave from the caller's tensor where they can. A lone result lands in the caller's."""

    fp8 = False

    def __init__(self, batch: Batch, dispatch: Dispatch, buffer: Buffer) -> None:
        self._batch, self._dispatch, self._buffer = batch, dispatch, buffer
        self._hidden = hidden = batch.hidden
        self._in_place = len(dispatch.parts) == 1 and dispatch.rows == len(batch.ids)
        if hidden.dtype is not torch.bfloat16:
            hidden, self._in_place = hidden.bfloat16(), False
        self._source = raw(hidden)
        if not self._in_place:
            self._landing = buffer.fit(dispatch.rows, hidden.shape[1]).array

    def outgoing(self, start: int, stop: int) -> tuple[bytes, Rows]:
        """For these rows of the dispatch: their scales, and themselves."""
        tokens = self._dispatch.tokens
        if tokens is None or stop - start == len(self._source):
            return b"", self._source
        # A shard answers only once it has read everything, so its result can replace its rows.
        return b"", self._source.take(tokens[start:stop], 0, self._landing[start:stop], "clip")

    def prepare(self) -> np.ndarray:
        """Runs while the shards work. Returns the memory for their results, by dispatch row."""
        if self._in_place:
            return raw(self._batch.result())
        self._grouping = grouping(self._dispatch, len(self._batch.ids), self._hidden.device)
        self._partials = self._buffer.rows[: self._dispatch.rows]
        return self._landing

    def finish(self) -> None:
        if not self._in_place:
            _deliver(self._batch, combine(self._partials, *self._grouping, self._hidden.dtype))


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

    def outgoing(self, start: int, stop: int) -> tuple[bytes, Rows]:
        rows = slice(None) if self._dispatch.tokens is None else slice(start, stop)
        scales = b"" if self._scales is None else self._scales[rows].numpy().tobytes()
        return scales, self._located(rows)

    def prepare(self) -> np.ndarray:
        tokens = len(self._batch.ids)
        self._grouping = None
        if len(self._dispatch.parts) > 1 or self._dispatch.rows < tokens:
            self._grouping = grouping(self._dispatch, tokens, self._batch.hidden.device)
        return self._landing

    def finish(self) -> None:
        hidden = self._batch.hidden
        partials = self._partials.to(hidden.device)  # blocks, so the buffer is free afterwards
        if self._grouping:
            _deliver(self._batch, combine(partials, *self._grouping, hidden.dtype))
        else:
            self._batch.result().copy_(partials)

    def _located(self, rows: slice) -> Rows:
        return self._outgoing[rows]

    def _stage(self, rows: Tensor, buffer: Buffer) -> None:
        results = self._dispatch.rows
        buffer.fit(results + len(rows), self._batch.hidden.shape[1])
        self._partials, self._landing = buffer.rows[:results], buffer.array
        staged = buffer.rows[results:].view(torch.uint8).flatten()[: rows.numel()].view(rows.shape)
        self._outgoing = staged.copy_(rows).numpy()


def _deliver(batch: Batch, total: Tensor) -> None:
    if batch.out is None:
        batch.out = total
    else:
        batch.out.copy_(total)


Payload = HostPayload | DevicePayload
