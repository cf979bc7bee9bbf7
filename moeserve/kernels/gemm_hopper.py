"""The grouped FP8 GEMM for Hopper, in Gluon.

One program stays on each processor and walks tiles of up to 128 rows by 256 outputs. A loader
warp group fills a ring of stages, each 128 inputs deep; one or two others multiply 64 rows each.

A scale that changes along K is applied by converting the accumulator itself to the next step's
unit, which needs no second accumulator and so allows the wide tile. While one warp group converts,
the other has the tensor cores. Their accumulator keeps about 14 bits, so every FOLD steps it is
added to a total, held as packed bf16 in the registers that remain.
"""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from moeserve.kernels.gemm import block_scales
from moeserve.kernels.primitives import BLOCK, activate, follow, inverse, magnitude, scale_for
from moeserve.kernels.problem import Gemm, Operands
from moeserve.kernels.quant import FP8
from moeserve.kernels.route import count_blocks, place_tile, read_band
from moeserve.kernels.tiles import Tile

WIDTH = gl.constexpr(256)
ROWS = gl.constexpr(64)  # of one warp group
FOLD = gl.constexpr(16)
# A step's scale is raised to this share of the tile's largest so far. Such a step counts for
# nothing either way, and the converted accumulator stays far inside fp32's range.
SCALE_FLOOR = gl.constexpr(2.0**-40)

SWIZZLED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8)
OPERAND = gl.constexpr(SWIZZLED)
VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
GATHER = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
THREADS = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 32]))
# One half of the accumulator, with the arena's shuffle undone: 8 adjacent outputs per thread.
HALF = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 4], [0, 32], [0, 64], [8, 0]],
        lane_bases=[[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 128],
    )
)


class Ring(NamedTuple):
    a: gl.shared_memory_descriptor  # [stages, height, 128]
    w: gl.shared_memory_descriptor  # [stages, 256, 128]
    a_scales: gl.shared_memory_descriptor  # [stages, height]
    w_scales: gl.shared_memory_descriptor  # [2 * stages, height]: each half's, once per row
    full: gl.shared_memory_descriptor  # [stages] barriers
    empty: gl.shared_memory_descriptor


@gluon.jit
def _schedule(
    o: Operands, rows: gl.tensor, ACROSS: gl.constexpr, T: gl.constexpr
) -> tuple[gl.tensor, ...]:
    """The block count, then this program's end and stride among the tiles.

    Only as many programs work as make the waves equal: a last wave of a few could not use
    the memory's bandwidth.
    """
    count = count_blocks(o.blocks, rows, T.height)
    tiles = count * ACROSS
    stride = gl.num_programs(0)
    if T.even_waves:
        stride = gl.cdiv(tiles, gl.maximum(gl.cdiv(tiles, stride), 1))
    return count, gl.where(gl.program_id(0) < stride, tiles, 0), gl.maximum(stride, 1)


@gluon.jit
def _turn(step: gl.tensor, T: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """A step's stage, and the parity of its lap of the ring."""
    step = step.to(gl.uint32)
    return (step % T.stages).to(gl.int32), (step // T.stages & 1).to(gl.int32)


@gluon.jit
def _load_weights(
    weights: tma.tensor_descriptor,
    ring: Ring,
    stage: gl.tensor,
    slot: gl.tensor,
    column: gl.tensor,
    k: gl.tensor,
    wanted: gl.tensor,
    G: gl.constexpr,
) -> None:
    row = (slot * (G.k // BLOCK) + k) * G.n + column * WIDTH
    full = ring.full.index(stage)
    mbarrier.expect(full, WIDTH * BLOCK, pred=wanted)
    tma.async_copy_global_to_shared(weights, [row, 0], full, ring.w.index(stage), pred=wanted)


@gluon.jit
def _load(
    weights: tma.tensor_descriptor,
    o: Operands,
    ring: Ring,
    rows: gl.tensor,
    G: gl.constexpr,
    T: gl.constexpr,
) -> None:
    ACROSS: gl.constexpr = (G.n + WIDTH - 1) // WIDTH
    STEPS: gl.constexpr = G.k // BLOCK
    EARLY: gl.constexpr = min(T.stages, STEPS) if G.down else 0
    count, end, stride = _schedule(o, rows, ACROSS, T)
    band = read_band(o.blocks, gl.program_id(0) // ACROSS, count, rows, T.height)
    if G.down:
        # Only the rows come from the kernel before, so the weights need not wait for it.
        if gl.program_id(0) < end:
            early = place_tile(band, gl.program_id(0), ACROSS, T.height)
            for first in gl.static_range(EARLY):
                _load_weights(weights, ring, first, early[0], early[1], first, True, G)
        follow(G.chains)

    lines = gl.arange(0, T.height, gl.SliceLayout(1, GATHER))
    depth = gl.arange(0, BLOCK, gl.SliceLayout(0, GATHER))
    threads = gl.arange(0, T.height, THREADS)
    a = o.a.to(gl.pointer_type(gl.float8e4nv))
    step = 0
    for tile in range(gl.program_id(0), end, stride):
        slot, column, first_row, height = place_tile(band, tile, ACROSS, T.height)
        band = read_band(o.blocks, (tile + stride) // ACROSS, count, rows, T.height)
        source = first_row + lines
        if G.gated:
            source = gl.load(o.pairs + source, lines < height, 0) // G.top_k
        offsets = source[:, None] * G.k + depth[None, :]
        for k in range(STEPS):
            stage, lap = _turn(step, T)
            mbarrier.wait(ring.empty.index(stage), lap ^ 1)
            _load_weights(weights, ring, stage, slot, column, k, step >= EARLY, G)
            async_copy.async_copy_global_to_shared(
                ring.a.index(stage), a + k * BLOCK + offsets, (lines < height)[:, None]
            )
            if G.down:
                scales = o.a_scales + (first_row + threads) * STEPS + k
                async_copy.async_copy_global_to_shared(
                    ring.a_scales.index(stage), scales, threads < height
                )
            if G.block_scales:
                for half in gl.static_range(2):
                    n = gl.minimum(column * WIDTH + half * BLOCK, G.n - BLOCK)
                    scales = block_scales(o, slot, n, k * BLOCK, G) + gl.zeros_like(threads)
                    async_copy.async_copy_global_to_shared(
                        ring.w_scales.index(2 * stage + half), scales
                    )
            async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)
            step += 1


@gluon.jit
def _halves(acc: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The accumulator's two blocks of outputs, in plain order. No value leaves its thread."""
    plain = acc.reshape(ROWS, 2, 4, 4, 4, 2).permute(0, 2, 4, 3, 5, 1).reshape(ROWS, BLOCK, 2)
    left, right = gl.split(plain)
    return gl.convert_layout(left, HALF, True), gl.convert_layout(right, HALF, True)


@gluon.jit
def _pack(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(
        "cvt.rn.bf16x2.f32 $0, $1, $2;", "=r,r,r", [left, right], gl.int32, True, 1
    )


@gluon.jit
def _unpack(total: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    return (total & -0x10000).to(gl.float32, bitcast=True), (total << 16).to(
        gl.float32, bitcast=True
    )


@gluon.jit
def _step_scale(
    ring: Ring, stage: gl.tensor, half: gl.constexpr, GROUP: gl.constexpr, G: gl.constexpr
) -> gl.tensor:
    BY_ROW: gl.constexpr = gl.SliceLayout(1, MMA)
    scale = gl.full([ROWS], 1.0, gl.float32, BY_ROW)
    if G.down:
        scale *= ring.a_scales.index(stage).slice(GROUP * ROWS, ROWS).load(BY_ROW)
    if G.block_scales:
        scale *= ring.w_scales.index(2 * stage + half).slice(GROUP * ROWS, ROWS).load(BY_ROW)
    return scale


@gluon.jit
def _reciprocal(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], gl.float32, True, 1)


@gluon.jit
def _unit(scale: gl.tensor, floor: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The accumulator's unit for a step, and the floor for the next."""
    size = gl.abs(scale)
    return gl.where(size < floor, floor, scale), gl.maximum(floor, size * SCALE_FLOOR)


@gluon.jit
def _accumulate(
    ring: Ring,
    step: gl.tensor,
    steps: gl.tensor,
    GROUP: gl.constexpr,
    G: gl.constexpr,
    T: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """The scaled sums of the next `steps` stages, for each half of the outputs."""
    SCALED: gl.constexpr = G.down or G.block_scales
    BY_ROW: gl.constexpr = gl.SliceLayout(1, MMA)
    is_left = (gl.arange(0, WIDTH, gl.SliceLayout(0, MMA)) < BLOCK)[None, :]
    left = gl.full([ROWS], 1.0, gl.float32, BY_ROW)
    right = left
    left_floor = gl.full([ROWS], 2.0**-126, gl.float32, BY_ROW)
    right_floor = left_floor
    running = hopper.warpgroup_mma_init(gl.zeros([ROWS, WIDTH], gl.float32, MMA))
    for k in range(steps):
        stage, lap = _turn(step + k, T)
        mbarrier.wait(ring.full.index(stage), lap)
        a, w = ring.a.index(stage).slice(GROUP * ROWS, ROWS), ring.w.index(stage).permute((1, 0))
        before = ring.empty.index(_turn(step + k - 1, T)[0])
        if SCALED:
            new_left, left_floor = _unit(_step_scale(ring, stage, 0, GROUP, G), left_floor)
            new_right, right_floor = _unit(_step_scale(ring, stage, 1, GROUP, G), right_floor)
            left, right = left * _reciprocal(new_left), right * _reciprocal(new_right)
            ratio = gl.where(is_left, left[:, None], right[:, None])
            left, right = new_left, new_right
            acc = hopper.warpgroup_mma_wait(0, (running,))
            if T.early:
                mbarrier.arrive(before, pred=k > 0)
            running = hopper.warpgroup_mma(a, w, acc * ratio, use_acc=k > 0, is_async=True)
            if not T.early:
                mbarrier.arrive(before, pred=k > 0)
        else:
            running = hopper.warpgroup_mma(a, w, running, use_acc=k > 0, is_async=True)
            hopper.warpgroup_mma_wait(1, (running,))
            mbarrier.arrive(before, pred=k > 0)
    acc = hopper.warpgroup_mma_wait(0, (running,))
    mbarrier.arrive(ring.empty.index(_turn(step + steps - 1, T)[0]))
    if SCALED:
        acc *= gl.where(is_left, left[:, None], right[:, None])
    return _halves(acc)


@gluon.jit
def _columns(table: gl.tensor, slot: gl.tensor, first: gl.tensor, G: gl.constexpr) -> gl.tensor:
    """A value per output, one to a thread: early in a tile there are no registers for more."""
    n = gl.minimum(first + gl.arange(0, BLOCK, THREADS), G.n - 1)
    return gl.load(table + slot * G.n + n)


@gluon.jit
def _spread(columns: gl.tensor) -> gl.tensor:
    return gl.convert_layout(columns, gl.SliceLayout(0, HALF))[None, :]


@gluon.jit
def _compute_tile(
    o: Operands,
    ring: Ring,
    step: gl.tensor,
    tile: gl.tuple,
    GROUP: gl.constexpr,
    G: gl.constexpr,
    T: gl.constexpr,
) -> None:
    STEPS: gl.constexpr = G.k // BLOCK
    RUNS: gl.constexpr = (STEPS + FOLD - 1) // FOLD
    slot, column, first_row, height = tile
    line = GROUP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, HALF))
    row, live, first = first_row + line, line < height, column * WIDTH
    target = gl.load(o.pairs + row, live, 0) if G.down else row
    if not G.down:
        scale = gl.load(o.a_scales + row, live, 0.0)[:, None]
    if not G.block_scales:
        left_scales = _columns(o.w_scales, slot, first, G)
        right_scales = _columns(o.w_scales, slot, first + BLOCK, G)

    if RUNS == 1:
        left, right = _accumulate(ring, step, STEPS, GROUP, G, T)
    else:
        total = gl.zeros([ROWS, BLOCK], gl.int32, HALF)
        for run in range(RUNS):
            done = run * STEPS // RUNS
            sums = _accumulate(ring, step + done, (run + 1) * STEPS // RUNS - done, GROUP, G, T)
            earlier = _unpack(total)
            total = _pack(earlier[0] + sums[0], earlier[1] + sums[1])
        left, right = _unpack(total)

    if not G.block_scales:
        left, right = left * _spread(left_scales), right * _spread(right_scales)
    if not G.down:
        left, right = left * scale, right * scale
    if o.bias is not None:
        left += _spread(_columns(o.bias, slot, first, G))
        right += _spread(_columns(o.bias, slot, first + BLOCK, G))
    n = gl.arange(0, BLOCK, gl.SliceLayout(0, HALF))[None, :]
    if G.gated:
        h = activate(left, right, G)
        h_scale = scale_for(magnitude(gl.max(gl.abs(h), 1)), True)
        h = (h * inverse(h_scale)[:, None]).to(gl.float8e4nv).to(gl.uint8, bitcast=True)
        out = o.out + row.to(gl.int64) * (G.n // 2) + column * BLOCK
        gl.store(out[:, None] + n, h, live[:, None])
        gl.store(o.out_scales + row * (G.n // WIDTH) + column, h_scale, live)
    else:
        out = (o.out + target.to(gl.int64) * G.outputs + first)[:, None] + n
        WHOLE: gl.constexpr = G.outputs % WIDTH == 0
        gl.store(out, left, live[:, None] & (WHOLE or first + n < G.outputs))
        gl.store(out + BLOCK, right, live[:, None] & (WHOLE or first + BLOCK + n < G.outputs))


@gluon.jit
def _compute(
    o: Operands, ring: Ring, rows: gl.tensor, GROUP: gl.constexpr, G: gl.constexpr, T: gl.constexpr
) -> None:
    ACROSS: gl.constexpr = (G.n + WIDTH - 1) // WIDTH
    STEPS: gl.constexpr = G.k // BLOCK
    count, end, stride = _schedule(o, rows, ACROSS, T)
    band = read_band(o.blocks, gl.program_id(0) // ACROSS, count, rows, T.height)
    step = 0
    for index in range(gl.program_id(0), end, stride):
        tile = place_tile(band, index, ACROSS, T.height)
        band = read_band(o.blocks, (index + stride) // ACROSS, count, rows, T.height)
        if GROUP == 0 or tile[3] > GROUP * ROWS:
            _compute_tile(o, ring, step, tile, GROUP, G, T)
        else:
            for k in range(STEPS):
                stage, lap = _turn(step + k, T)
                mbarrier.wait(ring.full.index(stage), lap)
                mbarrier.arrive(ring.empty.index(stage))
        step += STEPS


@gluon.jit(do_not_specialize=["rows"])
def _hopper_kernel(
    weights: tma.tensor_descriptor, o: Operands, rows: gl.int32, G: gl.constexpr, T: gl.constexpr
) -> None:
    STAGES: gl.constexpr = T.stages
    HEIGHT: gl.constexpr = T.height
    ring = Ring(
        gl.allocate_shared_memory(gl.float8e4nv, [STAGES, HEIGHT, BLOCK], OPERAND),
        gl.allocate_shared_memory(gl.float8e4nv, [STAGES, WIDTH, BLOCK], OPERAND),
        gl.allocate_shared_memory(gl.float32, [STAGES, HEIGHT], VECTOR),
        gl.allocate_shared_memory(gl.float32, [2 * STAGES, HEIGHT], VECTOR),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.full.index(stage), 1 + 128)  # the weights, and each loader thread
        mbarrier.init(ring.empty.index(stage), T.height // ROWS)
    hopper.fence_async_shared()
    if not G.down:
        follow(G.chains)
    if T.height == ROWS:
        gl.warp_specialize(
            [(_compute, (o, ring, rows, 0, G, T)), (_load, (weights, o, ring, rows, G, T))],
            [4],
            [232],
        )
    else:
        gl.warp_specialize(
            [
                (_compute, (o, ring, rows, 0, G, T)),
                (_compute, (o, ring, rows, 1, G, T)),
                (_load, (weights, o, ring, rows, G, T)),
            ],
            [4, 4],
            [232, 40],
        )


def run_hopper_gemm(
    operands: Operands, rows: int, blocks: int, gemm: Gemm, tile: Tile, processors: int
) -> None:
    lines = operands.w.view(FP8).flatten(0, 2)
    weights = TensorDescriptor.from_tensor(lines, [tile.width, tile.depth], SWIZZLED)
    programs = min(blocks * triton.cdiv(gemm.n, tile.width), processors)
    _hopper_kernel[(programs,)](weights, operands, rows, gemm, tile, launch_pdl=gemm.chains)
