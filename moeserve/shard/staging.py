"""Merges requests into one batch on the GPU, and returns each its result.

The kernels read and write requests where they lie, guided by a small table in pinned memory. So
the host copies nothing, and a whole pass is one graph launch, however many requests share it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeserve.kernels.gpu import describe_gpu
from moeserve.kernels.primitives import follow, widen
from moeserve.shard.request import HALF_HASH, Request, Step
from moeserve.shard.scheduler import MAX_PASS_REQUESTS
from moeserve.shard.store import Program
from moeserve.spec.memory import MAX_PASS_TOKENS
from moeserve.spec.model import ModelSpec
from moeserve.wire.frames import MAX_TOKENS

# The table has a column per request. Its rows are the distances in bytes from the arena to the
# request's rows and to its body, and bit fields. From the lowest: its tokens (10), FP8 (1), first
# row in the batch (12), step (2) and layer.
_TABLE = (3, MAX_PASS_REQUESTS)
_DIRECT_ROWS = 4  # more programs than this would queue for the table, so it is first copied over
_HASH = tl.constexpr(HALF_HASH)
_WHOLE, _FETCH, _FIRST_HALF, _SECOND_HALF = (tl.constexpr(step.value) for step in Step)


@triton.jit
def _copy(table, copy, ENTRIES: tl.constexpr, CHAINS: tl.constexpr):  # type: ignore[no-untyped-def]
    follow(CHAINS)
    at = tl.arange(0, 4 * ENTRIES)
    tl.store(copy + at, tl.load(table + at, at < 3 * ENTRIES), at < 3 * ENTRIES)


@triton.jit
def _gather(  # type: ignore[no-untyped-def]
    table, arena, layer, hidden, ids, weights, targets, kept,
    H: tl.constexpr, K: tl.constexpr, ENTRIES: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_K: tl.constexpr, ROW_ALIGNMENT: tl.constexpr,
    CHAINS: tl.constexpr,
):  # fmt: skip
    """One program fills one row of the batch. A row that no request owns gets ids of -1."""
    follow(CHAINS)
    row = tl.program_id(0)
    column = table + tl.arange(0, ENTRIES)
    places, bodies = tl.load(column), tl.load(column + ENTRIES)
    packed = tl.load(column + 2 * ENTRIES)
    firsts = (packed >> 11) & 0xFFF
    mine = (firsts <= row) & (row < firsts + (packed & 0x3FF))
    rows, fields = tl.sum(tl.where(mine, places, 0)), tl.sum(tl.where(mine, packed, 0))
    tokens, fp8, index = fields & 0x3FF, (fields >> 10) & 1, row - ((fields >> 11) & 0xFFF)
    body, step, live = tl.sum(tl.where(mine, bodies, 0)), (fields >> 23) & 3, tokens > 0

    k = tl.arange(0, BLOCK_K)
    floats = arena.to(tl.pointer_type(tl.float32)) + body // 4
    shorts = arena.to(tl.pointer_type(tl.int16))
    routing = tl.load(floats + index * K + k, live & (k < K), 0.0)
    chosen = tl.load(
        shorts + body // 2 + tokens * (K + fp8) * 2 + index * K + k, live & (k < K), -1
    )

    h = tl.arange(0, BLOCK_H)
    target = tl.multiple_of(rows // 2 + index * H, ROW_ALIGNMENT)
    if step > _FETCH:
        values = tl.load(kept + row * H + h, h < H, 0)
    elif fp8 == 1:
        scale = tl.load(floats + tokens * K + index)
        source = tl.multiple_of(rows + index * H, ROW_ALIGNMENT)
        byte = tl.load(arena + source + h, h < H, 0)
        value = widen(byte, False).to(tl.float32) * scale
        bits = tl.where((byte & 0x7F) == 0x7F, 0x7FC0, value.to(tl.int32, bitcast=True) >> 16)
        values = bits.to(tl.int16)
    else:
        values = tl.load(shorts + target + h, live & (h < H), 0)

    half = chosen.to(tl.int32) * _HASH >> 15 & 1
    chosen = tl.where((step == _WHOLE) | (step == half + _FIRST_HALF), chosen, -1)
    if step == _FETCH:
        tl.store(kept + row * H + h, values, h < H)
    tl.store(hidden + row * H + h, values, h < H)
    tl.store(ids + row * K + k, chosen.to(tl.int32), k < K)
    tl.store(weights + row * K + k, tl.where(chosen >= 0, routing, 0.0), k < K)
    tl.store(targets + row * 2, target)
    tl.store(targets + row * 2 + 1, tl.where(live, step, _FETCH))
    if row == 0:
        tl.store(layer, (fields >> 25).to(tl.int32))


@triton.jit
def _scatter(  # type: ignore[no-untyped-def]
    out, carried, targets, arena,
    H: tl.constexpr, BLOCK_H: tl.constexpr, ROW_ALIGNMENT: tl.constexpr, CHAINS: tl.constexpr,
):  # fmt: skip
    """One program writes one row of the result over the row that it came from."""
    follow(CHAINS)
    h = tl.arange(0, BLOCK_H)
    row = tl.program_id(0)
    target = tl.multiple_of(tl.load(targets + row * 2), ROW_ALIGNMENT)
    step = tl.load(targets + row * 2 + 1)  # padding has no result, as if it were fetched
    values = tl.load(out + row * H + h, h < H)
    if step == _SECOND_HALF:
        first = tl.load(carried + row * H + h, h < H).to(tl.float32)
        values = (first + values.to(tl.float32)).to(tl.bfloat16)
    if step == _FIRST_HALF:
        tl.store(carried + row * H + h, values, h < H)
    elif step != _FETCH:
        tl.store(arena.to(tl.pointer_type(tl.bfloat16)) + target + h, values, h < H)


class Staging:
    """Its tensors are allocated once, since graphs hold their addresses."""

    def __init__(self, spec: ModelSpec, arena: Tensor, device: torch.device):
        self._arena = arena
        self._base = arena.data_ptr()
        self._table = torch.zeros(_TABLE, dtype=torch.int64, pin_memory=device.type == "cuda")
        self._columns = [row.data for row in self._table.numpy()]
        self._used = 0  # columns

        def rows(width: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(MAX_PASS_TOKENS, width, dtype=dtype, device=device)

        self._layer = torch.zeros(1, dtype=torch.int32, device=device)
        self._hidden, self._out = (rows(spec.hidden, torch.bfloat16) for _ in range(2))
        self._ids, self._weights = rows(spec.top_k, torch.int32), rows(spec.top_k, torch.float32)
        # Between a request's steps: its rows, and the first half's sums.
        self._kept, self._carried = (torch.zeros_like(self._out[:MAX_TOKENS]) for _ in range(2))
        self._table_copy = torch.zeros(_TABLE, dtype=torch.int64, device=device)
        self._targets = rows(2, torch.int64)
        self._top_k = spec.top_k
        chains = device.type == "cuda" and describe_gpu(device).chains
        self._chain = {"CHAINS": chains, "launch_pdl": chains}
        self._shape = {
            "H": spec.hidden,
            "BLOCK_H": triton.next_power_of_2(spec.hidden),
            "ROW_ALIGNMENT": min(spec.hidden & -spec.hidden, 16),
            "num_warps": 4,
            **self._chain,
        }

    def describe(self, batch: list[Request]) -> int:
        """Fill the table. Returns the batch's tokens."""
        (places, bodies, fields), base, first = self._columns, self._base, 0
        for at, request in enumerate(batch):
            places[at] = request.home.address + request.rows - base
            bodies[at] = request.offset + (request.desk.address - base if request.desk else 0)
            fields[at] = (
                request.tokens | request.fp8 << 10 | first << 11 | request.step << 23
            ) | request.layer << 25
            first += request.tokens
        for at in range(len(batch), self._used):
            fields[at] = 0
        self._used = len(batch)
        return first

    def run(self, program: Program, size: int) -> None:
        """The batch that the table describes, padded to `size` tokens."""
        table = self._table
        if size > _DIRECT_ROWS:
            table = self._table_copy
            _copy[(1,)](self._table, table, MAX_PASS_REQUESTS, num_warps=1, **self._chain)
        _gather[(size,)](
            table, self._arena, self._layer, self._hidden.view(torch.int16), self._ids,
            self._weights, self._targets, self._kept.view(torch.int16),
            K=self._top_k, BLOCK_K=triton.next_power_of_2(self._top_k),
            ENTRIES=MAX_PASS_REQUESTS, **self._shape,
        )  # fmt: skip
        tensors = (self._hidden, self._ids, self._weights, self._out)
        program(self._layer, *(tensor[:size] for tensor in tensors))
        _scatter[(size,)](self._out, self._carried, self._targets, self._arena, **self._shape)
