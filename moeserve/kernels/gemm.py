"""The grouped GEMM in plain Triton, for every GPU, layout and activation type."""

import triton
import triton.language as tl

from moeserve.kernels.primitives import (
    BLOCK,
    MX_GROUP,
    activate,
    follow,
    inverse,
    magnitude,
    mx_scale,
    narrow,
    scale_for,
    shuffled,
    widen,
)
from moeserve.kernels.problem import Gemm, Operands, scale_stride
from moeserve.kernels.route import count_blocks, place_tile, read_band
from moeserve.kernels.tiles import Tile


@triton.jit
def weight_offsets(slot: tl.tensor, row: tl.tensor, k: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """Where input `k` of a stored row lies in `Projection.values`."""
    return (slot.to(tl.int64) * (G.k // BLOCK) + k // BLOCK) * (G.n * BLOCK) + (
        row * BLOCK + k % BLOCK
    )


@triton.jit
def block_scales(
    o: Operands, slot: tl.tensor, row: tl.tensor, k: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    return o.w_blocks + (slot * (G.k // BLOCK) + k // BLOCK) * (G.n // BLOCK) + row // BLOCK


@triton.jit
def mx_scales(
    o: Operands, slot: tl.tensor, row: tl.tensor, k: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    return o.w_groups + (slot.to(tl.int64) * G.n + row) * (G.k // MX_GROUP) + k // MX_GROUP


@triton.jit
def _step(
    acc: tl.tensor,
    a: tl.tensor,
    a_scale: tl.tensor,
    o: Operands,
    slot: tl.tensor,
    first: tl.tensor,
    k: tl.tensor,
    G: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Add T.depth inputs' products. Each step starts afresh, as FP8 accumulators are short."""
    n = first + tl.arange(0, T.width)
    tile = tl.multiple_of(o.w + weight_offsets(slot, 0, k, G), 16)
    w = tl.load(tile + shuffled(n)[:, None] * BLOCK + tl.arange(0, T.depth)[None, :])
    if a.dtype == tl.uint8:
        w, a = w.to(tl.float8e4nv, bitcast=True), a.to(tl.float8e4nv, bitcast=True)
    else:
        w = widen(w, G.fp8)
        if G.mx_scales:
            groups = k + MX_GROUP * tl.arange(0, T.depth // MX_GROUP)
            scale = mx_scale(tl.load(mx_scales(o, slot, n[:, None], groups[None, :], G)))
            w = w.reshape(T.width, T.depth // MX_GROUP, MX_GROUP) * scale[:, :, None]
        w = w.reshape(T.width, T.depth).to(a.dtype)
    if G.block_scales:
        acc += tl.dot(w, a) * (a_scale * tl.load(block_scales(o, slot, first, k, G)))
    elif G.down:
        acc += tl.dot(w, a) * a_scale
    else:
        acc = tl.dot(w, a, acc, max_num_imprecise_acc=T.depth if a.dtype.is_fp8() else None)
    return acc


@triton.jit
def add_bias(
    acc: tl.tensor, o: Operands, slot: tl.tensor, n: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    if o.bias is not None:
        acc += tl.load(o.bias + slot * G.n + n)
    return acc


@triton.jit
def _finish(
    acc: tl.tensor, scale: tl.tensor, o: Operands, slot: tl.tensor, n: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    """Apply what lies outside the sum: the activations' `scale`, row scales and the bias."""
    acc *= scale
    if G.row_scales:
        acc *= tl.load(o.w_rows + slot * G.n + n)
    return add_bias(acc, o, slot, n, G)


@triton.jit(do_not_specialize=["rows"])
def _gemm_kernel(o: Operands, rows: tl.int32, G: tl.constexpr, T: tl.constexpr) -> None:
    """One program computes T.width outputs of one block of rows.

    The weights are the tensor core's long side, so that an expert with few rows wastes little.
    """
    follow(G.chains)
    PARTS: tl.constexpr = 2 if G.gated else 1
    ACROSS: tl.constexpr = G.n // (PARTS * T.width)
    tile = tl.program_id(0)
    count = count_blocks(o.blocks, rows, T.height)
    if tile >= count * ACROSS:
        return
    band = read_band(o.blocks, tile // ACROSS, count, rows, T.height)
    slot, column, first_row, height = place_tile(band, tile, ACROSS, T.height)
    first = column * PARTS * T.width
    live = tl.arange(0, T.height)[None, :] < height
    row = first_row + tl.arange(0, T.height)[None, :]
    source = tl.load(o.pairs + row, live, 0) // G.top_k if G.gated else row
    a_rows = o.a + source.to(tl.int64) * G.k + tl.arange(0, T.depth)[:, None]

    acc = tl.full([T.width, T.height], 0, tl.float32)
    up = tl.full([T.width, T.height], 0, tl.float32)
    for k in range(0, G.k, T.depth):
        a = tl.load(a_rows + k, live, 0)
        a_scale = (
            tl.load(o.a_scales + row * scale_stride(G.k) + k // BLOCK, live) if G.down else 1.0
        )
        acc = _step(acc, a, a_scale, o, slot, first, k, G, T)
        if G.gated:
            up = _step(up, a, a_scale, o, slot, first + BLOCK, k, G, T)

    n = first + tl.arange(0, T.width)[:, None]
    scale = 1.0 if G.down else tl.load(o.a_scales + row, live)
    acc = _finish(acc, scale, o, slot, n, G)
    if G.gated:
        h = activate(acc, _finish(up, scale, o, slot, n + BLOCK, G), G)
        h_scale = scale_for(tl.max(magnitude(h), 0, keep_dims=True), True)
        out: tl.tensor = o.out
        h = narrow(h * inverse(h_scale), out.dtype.element_ty, G.fp8_activations, G.fp8)
        tl.store(out + row.to(tl.int64) * (G.n // 2) + n - column * BLOCK, h, live)
        tl.store(o.out_scales + row * scale_stride(G.n // 2) + column, h_scale, live)
    else:
        target = tl.load(o.pairs + row, live, 0) if G.down else row
        tl.store(o.out + target.to(tl.int64) * G.outputs + n, acc, live & (n < G.outputs))


def run_gemm(operands: Operands, rows: int, blocks: int, gemm: Gemm, tile: Tile) -> None:
    """`blocks` is the most that the rows can make."""
    across = gemm.n // tile.width // (2 if gemm.gated else 1)
    _gemm_kernel[(blocks * across,)](
        *(operands, rows, gemm, tile),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **gemm.options,
    )
