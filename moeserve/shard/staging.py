"""Merges requests into one batch on the GPU, and returns each its result.

The kernels read and write requests where they lie, guided by a small table in pinned memory. So
the host copies nothing, and a whole pass is one graph launch, however many requests share it.
"""

import struct

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeserve.shard.request import Request
from moeserve.shard.scheduler import MAX_PASS_REQUESTS, MAX_PASS_TOKENS
from moeserve.shard.store import Program
from moeserve.spec.model import ModelSpec
from moeserve.wire.frames import ALIGNMENT

# Per request: its rows' distance from the arena in bytes, then bit fields. From the lowest: its
# tokens (10), FP8 (1), first row in the batch (12), body's offset in ALIGNMENTs (24), and layer.
_ENTRY = struct.Struct("2q")


@triton.jit
def _gather(  # type: ignore[no-untyped-def]
    table, arena, layer, hidden, ids, weights, targets,
    H: tl.constexpr, K: tl.constexpr, ENTRIES: tl.constexpr, UNIT: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_K: tl.constexpr, ROW_ALIGNMENT: tl.constexpr,
):  # fmt: skip
    """One program fills one row of the batch. A row that no request owns gets ids of -1."""
    row = tl.program_id(0)
    places, packed = tl.split(tl.load(table + tl.arange(0, 2 * ENTRIES)).reshape(ENTRIES, 2))
    firsts = (packed >> 11) & 0xFFF
    mine = (firsts <= row) & (row < firsts + (packed & 0x3FF))
    rows, fields = tl.sum(tl.where(mine, places, 0)), tl.sum(tl.where(mine, packed, 0))
    tokens, fp8, index = fields & 0x3FF, (fields >> 10) & 1, row - ((fields >> 11) & 0xFFF)
    body, live = ((fields >> 23) & 0xFFFFFF) * UNIT, tokens > 0

    k = tl.arange(0, BLOCK_K)
    floats = arena.to(tl.pointer_type(tl.float32)) + body // 4
    shorts = arena.to(tl.pointer_type(tl.int16))
    routing = tl.load(floats + index * K + k, live & (k < K), 0.0)
    chosen = tl.load(
        shorts + body // 2 + tokens * (K + fp8) * 2 + index * K + k, live & (k < K), -1
    )

    h = tl.arange(0, BLOCK_H)
    target = tl.multiple_of(rows // 2 + index * H, ROW_ALIGNMENT)
    if fp8 == 1:
        scale = tl.load(floats + tokens * K + index)
        source = tl.multiple_of(rows + index * H, ROW_ALIGNMENT)
        byte = tl.load(arena + source + h, h < H, 0).to(tl.int32)
        # e4m3's bits, moved into a float16's places, read 2^8 too small. This needs no FP8 unit.
        half = (((byte & 0x80) << 8) | ((byte & 0x7F) << 7)).to(tl.int16)
        value = half.to(tl.float16, bitcast=True).to(tl.float32) * 256.0 * scale
        bits = tl.where((byte & 0x7F) == 0x7F, 0x7FC0, value.to(tl.int32, bitcast=True) >> 16)
        values = bits.to(tl.int16)
    else:
        values = tl.load(shorts + target + h, live & (h < H), 0)

    tl.store(hidden + row * H + h, values, h < H)
    tl.store(ids + row * K + k, chosen.to(tl.int32), k < K)
    tl.store(weights + row * K + k, tl.where(chosen >= 0, routing, 0.0), k < K)
    tl.store(targets + row * 2, target)
    tl.store(targets + row * 2 + 1, live.to(tl.int64))
    if row == 0:
        tl.store(layer, (fields >> 47).to(tl.int32))


@triton.jit
def _scatter(  # type: ignore[no-untyped-def]
    out, targets, arena, H: tl.constexpr, BLOCK_H: tl.constexpr, ROW_ALIGNMENT: tl.constexpr
):
    """One program writes one row of the result over the row that it came from."""
    row = tl.program_id(0)
    h = tl.arange(0, BLOCK_H)
    target = tl.multiple_of(tl.load(targets + row * 2), ROW_ALIGNMENT)
    mask = (tl.load(targets + row * 2 + 1) == 1) & (h < H)
    tl.store(
        arena.to(tl.pointer_type(tl.int16)) + target + h, tl.load(out + row * H + h, mask), mask
    )


class Staging:
    """Its tensors are allocated once, since graphs hold their addresses."""

    def __init__(self, spec: ModelSpec, arena: Tensor, device: torch.device):
        assert len(arena) <= ALIGNMENT << 24, "the table has 24 bits for an offset"
        self._arena = arena
        self._base = arena.data_ptr()
        self._table = torch.zeros(
            MAX_PASS_REQUESTS * 2, dtype=torch.int64, pin_memory=device.type == "cuda"
        )
        self._entries = self._table.numpy().data.cast("B")
        self._used = 0  # bytes of the table

        def rows(width: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(MAX_PASS_TOKENS, width, dtype=dtype, device=device)

        self._layer = torch.zeros(1, dtype=torch.int32, device=device)
        self._hidden, self._out = (rows(spec.hidden, torch.bfloat16) for _ in range(2))
        self._ids, self._weights = rows(spec.top_k, torch.int32), rows(spec.top_k, torch.float32)
        self._targets = rows(2, torch.int64)
        self._top_k = spec.top_k
        self._shape = {
            "H": spec.hidden,
            "BLOCK_H": triton.next_power_of_2(spec.hidden),
            "ROW_ALIGNMENT": min(spec.hidden & -spec.hidden, 16),
            "num_warps": 8,
        }

    def describe(self, batch: list[Request]) -> int:
        """Fill the table. Returns the batch's tokens."""
        entries, at, first = self._entries, 0, 0
        for request in batch:
            fields = request.tokens | request.fp8 << 10 | first << 11
            fields |= request.offset // ALIGNMENT << 23 | request.layer << 47
            _ENTRY.pack_into(entries, at, request.home.address + request.rows - self._base, fields)
            at += _ENTRY.size
            first += request.tokens
        if at < self._used:
            entries[at : self._used] = bytes(self._used - at)
        self._used = at
        return first

    def run(self, program: Program, size: int) -> None:
        """The batch that the table describes, padded to `size` tokens."""
        _gather[(size,)](
            self._table, self._arena, self._layer, self._hidden.view(torch.int16), self._ids,
            self._weights, self._targets,
            K=self._top_k, BLOCK_K=triton.next_power_of_2(self._top_k),
            ENTRIES=MAX_PASS_REQUESTS, UNIT=ALIGNMENT, **self._shape,
        )  # fmt: skip
        tensors = (self._hidden, self._ids, self._weights, self._out)
        program(self._layer, *(tensor[:size] for tensor in tensors))
        _scatter[(size,)](self._out.view(torch.int16), self._targets, self._arena, **self._shape)
