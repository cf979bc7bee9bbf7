"""Before the GEMMs: quantize the tokens, and sort their pairs by expert.

Atomic counters fix the order within an expert. It varies from run to run, and no result depends
on it. `combine` zeroes the counters again.

An expert's rows are cut into blocks of a tile's height, and up to BAND blocks make a band, whose
tiles run side by side so that they share weights and tokens in L2. `blocks` is `[1 + count, 4]`:
the count and a tile counter for each GEMM, then each block's slot and its band's first block,
first row and row count.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moeserve.kernels.primitives import follow
from moeserve.kernels.problem import Gemm, Operands
from moeserve.kernels.quant_kernel import quantize_spans, span_warps, span_width

BAND = tl.constexpr(20)  # above 16, so that an expert with about 2,048 rows is one band
COUNTER_STRIDE = tl.constexpr(8)  # a 32-byte sector each, so that the atomics run in parallel
SORT_PAIRS = 256


class Routing(NamedTuple):
    layer: Tensor  # [1] int32
    slots: Tensor  # [layers, E] int32; -1 where the expert is not held
    ids: Tensor  # [pairs] int32
    weights: Tensor  # [pairs] fp32
    counters: Tensor  # [E, COUNTER_STRIDE] int32
    ranks: Tensor  # [pairs] int32: the place within its expert, or -1


@triton.jit
def slots_of(routing: Routing, experts: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    row = routing.slots + tl.load(routing.layer) * EXPERTS
    return tl.load(row + experts, (experts >= 0) & (experts < EXPERTS), -1)


@triton.jit
def read_band(
    blocks: tl.tensor, block: tl.tensor, count: tl.tensor, rows: tl.tensor, HEIGHT: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A block's entry; past `count`, one with no rows. Without `blocks`, `rows` are in slot 0."""
    inside = block < count
    if blocks is None:
        first = block // BAND * BAND
        height = tl.where(inside, tl.minimum(rows - first * HEIGHT, BAND * HEIGHT), 0)
        band = (first * 0, first, first * HEIGHT, height)
    else:
        entry = blocks + 4 * (block + 1)
        slot, first = tl.load(entry, inside, 0), tl.load(entry + 1, inside, 0)
        band = (slot, first, tl.load(entry + 2, inside, 0), tl.load(entry + 3, inside, 0))
    return band


@triton.jit
def count_blocks(blocks: tl.tensor, rows: tl.tensor, HEIGHT: tl.constexpr) -> tl.tensor:
    return (rows + HEIGHT - 1) // HEIGHT if blocks is None else tl.load(blocks)


@triton.jit
def place_tile(
    band: tl.tuple, tile: tl.tensor, ACROSS: tl.constexpr, HEIGHT: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The slot, column, first row and row count of a tile, given block `tile // ACROSS`'s band."""
    slot, first_block, first_row, rows = band
    size = tl.maximum((rows + HEIGHT - 1) // HEIGHT, 1)
    within = tile - first_block * ACROSS
    column = within // size
    skipped = (within - column * size) * HEIGHT
    return slot, column, first_row + skipped, rows - skipped


@triton.jit
def _quantize_kernel(
    hidden: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    routing: Routing,  # None for a linear layer
    G: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program quantizes a token, and gives each of its pairs a rank."""
    follow(G.chains)
    token = tl.program_id(0)
    if routing is not None:
        choice = tl.arange(0, triton.next_power_of_2(G.top_k))
        pair = token * G.top_k + choice
        expert = tl.load(routing.ids + pair, choice < G.top_k, -1)
        held = slots_of(routing, expert, EXPERTS) >= 0
    span = token + tl.arange(0, 1)
    quantize_spans(
        hidden, out, scales, span, span >= 0,
        G.inputs, G.k, G.k, WIDTH, True, G.fp8_activations, G.fp8,
    )  # fmt: skip
    if routing is not None:
        rank = tl.atomic_add(routing.counters + expert * COUNTER_STRIDE, 1, held, sem="relaxed")
        tl.store(routing.ranks + pair, tl.where(held, rank, -1), choice < G.top_k)


@triton.jit(do_not_specialize=["pair_count"])
def _sort_kernel(
    routing: Routing,
    token_scales: tl.tensor,
    pairs: tl.tensor,
    row_scales: tl.tensor,
    blocks: tl.tensor,
    written: tl.tensor,
    pair_count: tl.int32,
    G: tl.constexpr,
    EXPERTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Program 0 lists the blocks. Each other one gives PAIRS pairs their rows."""
    follow(G.chains)
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    rows = tl.load(routing.counters + experts * COUNTER_STRIDE, experts < EXPERTS, 0)
    if tl.program_id(0) == 0:
        slot = slots_of(routing, experts, EXPERTS)
        size = (rows + HEIGHT - 1) // HEIGHT
        first_row, first_block = tl.cumsum(rows) - rows, tl.cumsum(size) - size
        tl.store(blocks + tl.arange(0, 4), tl.where(tl.arange(0, 4) == 0, tl.sum(size), 0))
        for block in range(tl.max(size)):
            band = block // BAND * BAND
            entry = blocks + 4 * (1 + first_block + block)
            tl.store(entry, slot, block < size)
            tl.store(entry + 1, first_block + band, block < size)
            tl.store(entry + 2, first_row + band * HEIGHT, block < size)
            tl.store(entry + 3, tl.minimum(rows - band * HEIGHT, BAND * HEIGHT), block < size)
    else:
        pair = (tl.program_id(0) - 1) * PAIRS + tl.arange(0, PAIRS)
        live = pair < pair_count
        rank = tl.load(routing.ranks + pair, live, -1)
        expert = tl.load(routing.ids + pair, live, 0)
        scale = tl.load(token_scales + pair // G.top_k, live)
        if G.weight_on_input:
            scale *= tl.load(routing.weights + pair, live)
        row = tl.gather(tl.cumsum(rows) - rows, tl.where(rank >= 0, expert, 0), 0) + rank
        tl.store(pairs + row, pair, rank >= 0)
        tl.store(row_scales + row, scale, rank >= 0)
        tl.store(written + pair, 0, live)


def most_blocks(pairs: int, experts: int, height: int) -> int:
    return pairs // height + min(pairs, experts)


def quantize_tokens(
    hidden: Tensor, out: Tensor, scales: Tensor, gemm: Gemm, routing: Routing | None = None
) -> None:
    width = span_width(gemm.k)
    experts = 0 if routing is None else routing.slots.shape[1]
    _quantize_kernel[(len(hidden),)](
        *(hidden, out, scales, routing, gemm, experts, width),
        num_warps=span_warps(width),
        **gemm.options,
    )


def sort_pairs(
    routing: Routing, token_scales: Tensor, into: Operands, gemm: Gemm, height: int
) -> None:
    """Fill in what the gate/up GEMM's operands say about rows."""
    count = routing.ids.numel()
    _sort_kernel[(1 + triton.cdiv(count, SORT_PAIRS),)](
        *(routing, token_scales, into.pairs, into.a_scales, into.blocks, into.written, count),
        *(gemm, routing.slots.shape[1], height, SORT_PAIRS),
        **gemm.options,
    )
