"""The warp group that picks tiles and fills the ring."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from moeserve.kernels.gemm import block_scales
from moeserve.kernels.hopper.ring import (
    ARRIVALS,
    LINES,
    THREADS,
    WIDTH,
    Ring,
    announce,
    claim,
    turn,
)
from moeserve.kernels.primitives import BLOCK, follow
from moeserve.kernels.problem import Operands, scale_stride
from moeserve.kernels.route import count_blocks, place_tile, read_band

LOOKAHEAD = gl.constexpr(3)  # steps before a tile's end at which the next is taken
FEW_WAVES = gl.constexpr(4)
GATHER = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))

# Triton 3.6 knows these by their longer name only, and 3.9 by the shorter.
load_tile, load_each = (
    getattr(module, "async_load", module.async_copy_global_to_shared)
    for module in (tma, async_copy)
)


@gluon.jit
def _load_weights(
    weights: tma.tensor_descriptor,
    ring: Ring,
    stage: gl.tensor,
    tile: gl.tuple,
    k: gl.tensor,
    wanted: gl.tensor,
    G: gl.constexpr,
) -> None:
    row = (tile[0] * (G.k // BLOCK) + k) * G.n + tile[1] * WIDTH
    full = ring.full.index(stage)
    mbarrier.expect(full, WIDTH * BLOCK, pred=wanted)
    load_tile(weights, [row, 0], full, ring.w.index(stage), pred=wanted)


@gluon.jit
def _row_of(line: gl.tensor, G: gl.constexpr) -> gl.tensor:
    """A row's two planes lie 8 lines apart, where the tensor cores give them to one thread."""
    return line if G.planes == 1 else line // 16 * 8 + line % 8


@gluon.jit
def _sources(o: Operands, tile: gl.tuple, group: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    """Where each of a warp group's lines starts in `o.a`; negative past the tile's end.

    Rows that are not gathered are counted from the tile's first, to stay within 32 bits.
    """
    line = group * LINES + gl.arange(0, LINES, gl.SliceLayout(1, GATHER))
    row = _row_of(line, G)
    source = gl.load(o.pairs + tile[2] + row, row < tile[3], 0) // G.top_k if G.gated else row
    return gl.where(row < tile[3], source * G.planes + line // 8 % G.planes, -1)[:, None] * G.k


@gluon.jit
def _load_rows(
    o: Operands,
    ring: Ring,
    stage: gl.tensor,
    tile: gl.tuple,
    sources: gl.tuple,
    k: gl.tensor,
    G: gl.constexpr,
    T: gl.constexpr,
) -> None:
    """A step's activations and scales. They count as arrived when the copies have."""
    GROUPS: gl.constexpr = T.height * G.planes // LINES
    slot, column, first_row, height = tile
    a = o.a.to(gl.pointer_type(gl.float8e4nv)) + k * BLOCK
    if not G.gated:
        a += first_row.to(gl.int64) * (G.planes * G.k)
    depth = gl.arange(0, BLOCK, gl.SliceLayout(0, GATHER))[None, :]
    threads = gl.arange(0, LINES, THREADS)
    for group in gl.static_range(GROUPS):
        if group == 0 or height * G.planes > group * LINES:
            part, source = stage * GROUPS + group, sources[group]
            load_each(ring.a.index(part), a + (source + depth), source >= 0)
            if G.down:
                row = _row_of(group * LINES + threads, G)
                scales = o.a_scales + (first_row + row) * scale_stride(G.k) + k
                load_each(ring.a_scales.index(part), scales, row < height)
    if G.block_scales:
        for half in gl.static_range(2):
            n = gl.minimum(column * WIDTH + half * BLOCK, G.n - BLOCK)
            scale = block_scales(o, slot, n, k * BLOCK, G) + gl.zeros_like(threads)
            load_each(ring.w_scales.index(2 * stage + half), scale)
    async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)


@gluon.jit
def _await_rows(
    o: Operands, tile: gl.tuple, step: gl.tensor, G: gl.constexpr, T: gl.constexpr
) -> None:
    """The down GEMM starts on processors that the gate/up GEMM has left, while its last tiles
    still run. For as long as one of those can take, wait for this tile's own rows only."""
    if step < G.n // BLOCK:
        writers = gl.cdiv(gl.minimum(tile[3], T.height) * G.planes, LINES) * (G.k // BLOCK)
        while _acquire(o.written + tile[2]) < writers:
            pass
    else:
        gdc_wait()


@gluon.jit
def _acquire(counter: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(
        "ld.acquire.gpu.global.b32 $0, [$1];", "=r,l,~{memory}", [counter], gl.int32, False, 1
    )


@gluon.jit
def load(
    weights: tma.tensor_descriptor,
    o: Operands,
    ring: Ring,
    rows: gl.tensor,
    G: gl.constexpr,
    T: gl.constexpr,
) -> None:
    """Takes tiles in order from a shared counter, and late, so that the tiles which share weights
    start together and meet them in L2."""
    ACROSS: gl.constexpr = (G.n + WIDTH - 1) // WIDTH
    STEPS: gl.constexpr = G.k // BLOCK
    EARLY: gl.constexpr = min(T.stages, STEPS) if G.down else 0
    index, programs = gl.program_id(0), gl.num_programs(0)
    count = count_blocks(o.blocks, rows, T.height)
    waves = gl.cdiv(count * ACROSS, programs)
    if G.down and waves > 1 and waves <= FEW_WAVES:
        # A last wave of a few tiles could not use the memory's bandwidth, so make them equal.
        programs = gl.cdiv(count * ACROSS, waves)
    index = gl.where(index < programs, index, count * ACROSS)
    band = read_band(o.blocks, index // ACROSS, count, rows, T.height)
    tile = place_tile(band, index, ACROSS, T.height)
    announce(ring, 0, tile, T)
    if G.down:
        # Only the rows come from the kernel before, so the weights need not wait for it.
        for first in gl.static_range(EARLY):
            _load_weights(weights, ring, first, tile, first, tile[3] > 0, G)
        if T.overlap:
            gdc_launch_dependents()
        else:
            follow(G.chains)

    step = 0
    while tile[3] > 0:
        if G.down and T.overlap:
            _await_rows(o, tile, step, G, T)
        sources = (_sources(o, tile, 0, G), _sources(o, tile, 1, G))
        for k in range(STEPS):
            stage = claim(ring, step, T)
            _load_weights(weights, ring, stage, tile, k, step >= EARLY, G)
            _load_rows(o, ring, stage, tile, sources, k, G, T)
            step += 1
            if k == max(STEPS - LOOKAHEAD, 0):
                if o.blocks is None:
                    index += programs
                else:
                    index = programs + gl.atomic_add(o.blocks + 1 + G.down, 1, sem="relaxed")
                band = read_band(o.blocks, index // ACROSS, count, rows, T.height)
        tile = place_tile(band, index, ACROSS, T.height)
        announce(ring, step, tile, T)
    mbarrier.arrive(ring.full.index(turn(step, T)[0]), count=ARRIVALS)
    gdc_wait()
