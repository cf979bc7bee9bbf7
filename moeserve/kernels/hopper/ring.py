"""The shared memory between the loader and the multipliers: a ring of stages, 128 inputs deep."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from moeserve.kernels.primitives import BLOCK

WIDTH = gl.constexpr(256)  # outputs of a tile
LINES = gl.constexpr(64)  # that one warp group multiplies: a line is one plane of a row
ARRIVALS = gl.constexpr(1 + 128)  # that fill a stage: the weights, and each loader thread

OPERAND = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8))
VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
THREADS = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class Ring(NamedTuple):
    a: gl.shared_memory_descriptor  # [stages * groups, LINES, 128]
    w: gl.shared_memory_descriptor  # [stages, WIDTH, 128]
    a_scales: gl.shared_memory_descriptor  # [stages * groups, LINES]
    w_scales: gl.shared_memory_descriptor  # [stages * 2, LINES]: each half's, once per row
    tiles: gl.shared_memory_descriptor  # [stages * 4, 1]: `place_tile`, with a tile's first step
    full: gl.shared_memory_descriptor  # [stages] barriers
    empty: gl.shared_memory_descriptor


@gluon.jit
def make_ring(STAGES: gl.constexpr, GROUPS: gl.constexpr) -> Ring:
    ring = Ring(
        gl.allocate_shared_memory(gl.float8e4nv, [STAGES * GROUPS, LINES, BLOCK], OPERAND),
        gl.allocate_shared_memory(gl.float8e4nv, [STAGES, WIDTH, BLOCK], OPERAND),
        gl.allocate_shared_memory(gl.float32, [STAGES * GROUPS, LINES], VECTOR),
        gl.allocate_shared_memory(gl.float32, [STAGES * 2, LINES], VECTOR),
        gl.allocate_shared_memory(gl.int32, [STAGES * 4, 1], VECTOR),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.full.index(stage), ARRIVALS)
        mbarrier.init(ring.empty.index(stage), GROUPS)
    fence_async_shared()
    return ring


@gluon.jit
def turn(step: gl.tensor, T: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """A step's stage, and the parity of its lap of the ring."""
    step = gl.cast(step, gl.uint32)
    return (step % T.stages).to(gl.int32), (step // T.stages & 1).to(gl.int32)


@gluon.jit
def claim(ring: Ring, step: gl.tensor, T: gl.constexpr) -> gl.tensor:
    stage, lap = turn(step, T)
    mbarrier.wait(ring.empty.index(stage), lap ^ 1)
    return stage


@gluon.jit
def receive(ring: Ring, step: gl.tensor, T: gl.constexpr) -> gl.tensor:
    stage, lap = turn(step, T)
    mbarrier.wait(ring.full.index(stage), lap)
    return stage


@gluon.jit
def release(ring: Ring, step: gl.tensor, T: gl.constexpr) -> None:
    mbarrier.arrive(ring.empty.index(turn(step, T)[0]))


@gluon.jit
def announce(ring: Ring, step: gl.tensor, tile: gl.tuple, T: gl.constexpr) -> None:
    """Tell the others which tile starts at `step`. One with no rows ends their work."""
    stage = claim(ring, step, T)
    for field in gl.static_range(4):
        ring.tiles.index(4 * stage + field).store(gl.full([1], tile[field], gl.int32, THREADS))


@gluon.jit
def announced(ring: Ring, step: gl.tensor, field: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    return gl.max(ring.tiles.index(4 * turn(step, T)[0] + field).load(THREADS), 0)
