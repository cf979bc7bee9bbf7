"""The warp groups that multiply tiles and write their outputs."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import debug_barrier

from moeserve.kernels.hopper.accumulator import accumulate, half_layout
from moeserve.kernels.hopper.ring import LINES, THREADS, WIDTH, Ring, announced, receive, release
from moeserve.kernels.primitives import (
    BLOCK,
    activate,
    inverse,
    magnitude,
    narrow,
    remainder,
    scale_for,
)
from moeserve.kernels.problem import Operands, scale_stride


@gluon.jit
def _columns(table: gl.tensor, slot: gl.tensor, first: gl.tensor, G: gl.constexpr) -> gl.tensor:
    """A value per output, one to a thread: early in a tile there are no registers for more."""
    n = gl.minimum(first + gl.arange(0, BLOCK, THREADS), G.n - 1)
    return gl.load(table + slot * G.n + n)


@gluon.jit
def _spread(columns: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(columns, gl.SliceLayout(0, half_layout(G.planes)))[None, :]


@gluon.jit
def _store(out: gl.tensor, half: gl.tensor, live: gl.tensor, n: gl.tensor, G: gl.constexpr) -> None:
    """The down GEMM's outputs are asked to stay in L2 for the combine."""
    inside = live[:, None] & (G.outputs % WIDTH == 0 or n < G.outputs)
    gl.store(out, half, inside, eviction_policy="evict_last" if G.down else "")


@gluon.jit
def _multiply_tile(
    o: Operands,
    ring: Ring,
    step: gl.tensor,
    tile: gl.tuple,
    GROUP: gl.constexpr,
    G: gl.constexpr,
    T: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = LINES // G.planes
    HALF: gl.constexpr = half_layout(G.planes)
    slot, column, first_row, height = tile
    place = GROUP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, HALF))
    row, live, first = first_row + place, place < height, column * WIDTH
    target = gl.load(o.pairs + row, live, 0) if G.down else row
    scale = 1.0 if G.down else gl.load(o.a_scales + row, live, 0.0)[:, None]
    if G.row_scales:
        left_scales = _columns(o.w_rows, slot, first, G)
        right_scales = _columns(o.w_rows, slot, first + BLOCK, G)

    left, right, left_unit, right_unit = accumulate(ring, step, GROUP, G, T)
    left, right = left * (left_unit * scale), right * (right_unit * scale)
    if G.row_scales:
        left, right = left * _spread(left_scales, G), right * _spread(right_scales, G)
    if o.bias is not None:
        left += _spread(_columns(o.bias, slot, first, G), G)
        right += _spread(_columns(o.bias, slot, first + BLOCK, G), G)
    n = gl.arange(0, BLOCK, gl.SliceLayout(0, HALF))[None, :]
    if G.gated:
        h = activate(left, right, G)
        h_scale = scale_for(magnitude(gl.max(gl.abs(h), 1)), True)
        h *= inverse(h_scale)[:, None]
        out = (o.out + row.to(gl.int64) * (G.planes * G.n // 2) + column * BLOCK)[:, None] + n
        gl.store(out, narrow(h, gl.uint8, True, True), live[:, None])
        if G.planes == 2:
            gl.store(out + G.n // 2, remainder(h), live[:, None])
        gl.store(o.out_scales + row * scale_stride(G.n // 2) + column, h_scale, live)
        if T.overlap:
            debug_barrier()
            gl.atomic_add(o.written + first_row, 1, sem="release")
    else:
        out = (o.out + target.to(gl.int64) * G.outputs + first)[:, None] + n
        _store(out, left, live, first + n, G)
        _store(out + BLOCK, right, live, first + BLOCK + n, G)


@gluon.jit
def multiply(
    o: Operands, ring: Ring, GROUP: gl.constexpr, G: gl.constexpr, T: gl.constexpr
) -> None:
    STEPS: gl.constexpr = G.k // BLOCK
    step = 0
    receive(ring, step, T)
    height = announced(ring, step, 3, T)
    while height > 0:
        if GROUP == 0 or height * G.planes > GROUP * LINES:
            slot, column = announced(ring, step, 0, T), announced(ring, step, 1, T)
            tile = (slot, column, announced(ring, step, 2, T), height)
            _multiply_tile(o, ring, step, tile, GROUP, G, T)
        else:
            for k in range(STEPS):
                receive(ring, step + k, T)
                release(ring, step + k, T)
        step += STEPS
        receive(ring, step, T)
        height = announced(ring, step, 3, T)
