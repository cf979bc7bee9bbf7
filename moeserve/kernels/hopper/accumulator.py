"""A warp group's sums over K.

A scale that changes along K is applied by converting the accumulator itself to the next step's
unit, which needs no second accumulator and so allows the wide tile. While one warp group converts,
the other has the tensor cores. Their accumulator keeps about 14 bits, so every FOLD steps it is
added to a total, held as packed bf16 in the registers that remain; the last run is added in fp32.
16-bit activations have half as many sums and a tighter bound, so their total is fp32 and is added
to four times as often.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from moeserve.kernels.hopper.ring import LINES, WIDTH, Ring, receive, release
from moeserve.kernels.primitives import BLOCK, MIN_SCALE, REMAINDER_SCALE

FOLD = gl.constexpr(16)
# A step's scale is raised to this share of the tile's largest so far. Such a step counts for
# nothing either way, and the converted accumulator stays far inside fp32's range.
SCALE_FLOOR = gl.constexpr(2.0**-40)
MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 32]))


@gluon.constexpr_function
def half_layout(planes: int) -> gl.DistributedLinearLayout:
    """Half a tile's outputs, with the arena's shuffle undone: 8 adjacent ones per thread."""
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 4], [0, 32], [0, 64]] + [[8, 0]] * (planes == 1),
        lane_bases=[[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16 // planes, 0], [32 // planes, 0]],
        block_bases=[],
        shape=[64 // planes, 128],
    )


@gluon.jit
def _halves(acc: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The accumulator's two blocks of outputs, in plain order. No value leaves its thread."""
    plain = acc.reshape(LINES, 2, 4, 4, 4, 2).permute(0, 2, 4, 3, 5, 1).reshape(LINES, BLOCK, 2)
    left, right = gl.split(plain)
    return gl.convert_layout(left, half_layout(1), True), gl.convert_layout(
        right, half_layout(1), True
    )


@gluon.jit
def _add_planes(half: gl.tensor) -> gl.tensor:
    planes = half.reshape(4, 2, 8, BLOCK).permute(0, 2, 3, 1).reshape(LINES // 2, BLOCK, 2)
    rounded, rest = gl.split(planes)
    return gl.convert_layout(rounded + rest * (1 / REMAINDER_SCALE), half_layout(2), True)


@gluon.jit
def _pack(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(
        "cvt.rn.bf16x2.f32 $0, $1, $2;", "=r,r,r", [left, right], gl.int32, True, 1
    )


@gluon.jit
def _fold(total: gl.tensor, sums: gl.tuple, G: gl.constexpr) -> gl.tensor:
    """Packed, this takes no longer than converting units, so the tensor cores do not wait."""
    left, right, left_unit, right_unit = sums
    if G.planes == 1:
        terms = [_pack(left, right), _pack(left_unit, right_unit), total]
        total = gl.inline_asm_elementwise(
            "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", terms, gl.int32, True, 1
        )
    else:
        total = total[0] + left, total[1] + right
    return total


@gluon.jit
def _unpack(total: gl.tensor, G: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    if G.planes == 1:
        left = (total & -0x10000).to(gl.float32, bitcast=True)
        right = (total << 16).to(gl.float32, bitcast=True)
    else:
        left, right = total
    return left, right


@gluon.jit
def _reciprocal(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], gl.float32, True, 1)


@gluon.jit
def _unit(
    ring: Ring, part: gl.tensor, half: gl.tensor, floor: gl.tensor, G: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """What 1 in the accumulator stands for during a step, and the floor for the next."""
    scale = gl.full_like(floor, 1.0)
    if G.down:
        scale *= ring.a_scales.index(part).load(floor.type.layout)
    if G.block_scales:
        scale *= ring.w_scales.index(half).load(floor.type.layout)
    size = gl.abs(scale)
    return gl.where(size < floor, floor, scale), gl.maximum(floor, size * SCALE_FLOOR)


@gluon.jit
def _multiply(
    ring: Ring, stage: gl.tensor, part: gl.tensor, acc: gl.tensor, ADD: gl.constexpr
) -> hopper.warpgroup_mma_accumulator:
    w = ring.w.index(stage).permute((1, 0))
    return hopper.warpgroup_mma(ring.a.index(part), w, acc, use_acc=ADD, is_async=True)


@gluon.jit
def _run(
    ring: Ring,
    step: gl.tensor,
    steps: gl.tensor,
    GROUP: gl.constexpr,
    G: gl.constexpr,
    T: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """The sums of the next `steps` stages for each half of the outputs, then their units."""
    GROUPS: gl.constexpr = T.height * G.planes // LINES
    is_left = (gl.arange(0, WIDTH, gl.SliceLayout(0, MMA)) < BLOCK)[None, :]
    stage = receive(ring, step, T)
    part = stage * GROUPS + GROUP
    zeros = gl.zeros([LINES, WIDTH], gl.float32, MMA)
    running = _multiply(ring, stage, part, zeros, False)
    least = gl.full([LINES], MIN_SCALE, gl.float32, gl.SliceLayout(1, MMA))
    left, left_floor = _unit(ring, part, 2 * stage, least, G)
    right, right_floor = _unit(ring, part, 2 * stage + 1, least, G)
    for k in range(1, steps):
        stage = receive(ring, step + k, T)
        part = stage * GROUPS + GROUP
        if G.down or G.block_scales:
            new_left, left_floor = _unit(ring, part, 2 * stage, left_floor, G)
            new_right, right_floor = _unit(ring, part, 2 * stage + 1, right_floor, G)
            left, right = left * _reciprocal(new_left), right * _reciprocal(new_right)
            ratio = gl.where(is_left, left[:, None], right[:, None])
            left, right = new_left, new_right
            acc = hopper.warpgroup_mma_wait(0, (running,))
            release(ring, step + k - 1, T)
            running = _multiply(ring, stage, part, acc * ratio, True)
        else:
            running = _multiply(ring, stage, part, running, True)
            hopper.warpgroup_mma_wait(1, (running,))
            release(ring, step + k - 1, T)
    sums = _halves(hopper.warpgroup_mma_wait(0, (running,)))
    release(ring, step + steps - 1, T)
    PLAIN: gl.constexpr = gl.SliceLayout(1, half_layout(1))
    left = gl.convert_layout(left, PLAIN, True)[:, None]
    right = gl.convert_layout(right, PLAIN, True)[:, None]
    if G.planes == 2:
        result = _add_planes(sums[0] * left), _add_planes(sums[1] * right), 1.0, 1.0
    else:
        result = sums[0], sums[1], left, right
    return result


@gluon.jit
def accumulate(
    ring: Ring, step: gl.tensor, GROUP: gl.constexpr, G: gl.constexpr, T: gl.constexpr
) -> tuple[gl.tensor, ...]:
    """`_run` over a whole tile."""
    STEPS: gl.constexpr = G.k // BLOCK
    SPAN: gl.constexpr = FOLD if G.planes == 1 else FOLD // 4
    RUNS: gl.constexpr = (STEPS + SPAN - 1) // SPAN
    ROWS: gl.constexpr = LINES // G.planes
    if RUNS == 1:
        result = _run(ring, step, STEPS, GROUP, G, T)
    else:
        zeros = gl.zeros([ROWS, BLOCK], gl.float32, half_layout(G.planes))
        total = zeros.to(gl.int32) if G.planes == 1 else (zeros, zeros)
        # The step is never negative. With a known count of one, ptxas would put off the fold
        # until the last run has begun, and spill.
        for run in range(RUNS - 1 + (step >> 31)):
            done = run * STEPS // RUNS
            sums = _run(ring, step + done, (run + 1) * STEPS // RUNS - done, GROUP, G, T)
            total = _fold(total, sums, G)
        LAST: gl.constexpr = (RUNS - 1) * STEPS // RUNS
        last = _run(ring, step + LAST, STEPS - LAST, GROUP, G, T)
        left, right = _unpack(total, G)
        result = left + last[0] * last[2], right + last[1] * last[3], 1.0, 1.0
    return result
