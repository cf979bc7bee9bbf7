"""Device functions that the kernels share. The Gluon kernel calls the element-wise ones too."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from moeserve.kernels import quant
from moeserve.spec import scheme

BLOCK = tl.constexpr(scheme.BLOCK)
MX_GROUP = tl.constexpr(scheme.MX_GROUP)
FP8_MAX = tl.constexpr(quant.FP8_MAX)
REMAINDER_SCALE = tl.constexpr(16.0)
MIN_SCALE = tl.constexpr(quant.MIN_SCALE)


@triton.jit
def follow(CHAINS: tl.constexpr) -> None:
    """Wait until all earlier kernels have finished, and let the next one start up."""
    if CHAINS:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """`|x|` of fp32 as bits. Unlike a float maximum, the maximum of these never drops a NaN."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(amax: tl.tensor, POWER_OF_TWO: tl.constexpr) -> tl.tensor:
    """`quant.scale_for`, of a `magnitude`."""
    if POWER_OF_TWO:
        scale = ((amax + (0x1FFFFF - (8 << 23))) & -0x800000).to(tl.float32, bitcast=True)
    else:
        scale = amax.to(tl.float32, bitcast=True) * (1 / FP8_MAX)
    return tl.where(amax < 0x7F800000, tl.maximum(scale, MIN_SCALE), float("nan"))


@triton.jit
def inverse(scale: tl.tensor) -> tl.tensor:
    """The exact reciprocal of a power of two; NaN of NaN."""
    bits = (254 << 23) - scale.to(tl.int32, bitcast=True)
    return tl.where(scale == scale, bits.to(tl.float32, bitcast=True), scale)


@triton.jit
def round_to_fp8(x: tl.tensor, SMALLEST_NORMAL: tl.constexpr = 2.0**-6) -> tl.tensor:
    """The nearest e4m3 value, in fp32 and with no FP8 hardware: see `reference.round_to_fp8`."""
    power = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    shift = tl.maximum(power, SMALLEST_NORMAL) * (1.5 * 2**20)
    return (x + shift) - shift


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr, ROUND: tl.constexpr, FP8: tl.constexpr) -> tl.tensor:
    """fp32 within e4m3's range as e4m3 bytes (uint8), or in 16 bits, rounded like e4m3 if ROUND."""
    if tl.uint8 != DTYPE:
        result = (round_to_fp8(x) if ROUND else x).to(DTYPE)
    elif FP8:
        result = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        half = (round_to_fp8(x) * (1 / 256)).to(tl.float16).to(tl.int16, bitcast=True)
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        result = tl.where(x == x, sign | ((half >> 7) & 0x7F), 0x7F).to(tl.uint8)
    return result


@triton.jit
def remainder(x: tl.tensor) -> tl.tensor:
    """What rounding to e4m3 takes from `x`, scaled up, as e4m3 bytes. With it 8 bits survive."""
    lost = x - x.to(tl.float8e4nv).to(tl.float32)
    return narrow(lost * REMAINDER_SCALE, tl.uint8, True, True)


@triton.jit
def widen(w: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """e4m3 bytes as fp16, exactly; 16-bit weights as they are."""
    if w.dtype != tl.uint8:
        result = w
    elif FP8:
        result = w.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # fp16 has one more exponent bit, so the same fields read 256 times too small.
        bits = (w.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001
        result = bits.to(tl.float16, bitcast=True) * 256.0
    return result


@triton.jit
def mx_scale(byte: tl.tensor) -> tl.tensor:
    """An e8m0 byte as fp32. Byte 0 is a subnormal."""
    return tl.maximum(byte.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def shuffled(row: tl.tensor) -> tl.tensor:
    """Where `arena.Projection` keeps a row, and the other way round."""
    return (row & -31) | ((row & 6) << 2) | ((row & 24) >> 2)


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """`reference.activate`, for the gate/up `Gemm` G."""
    A: tl.constexpr = G.activation
    if A.limit is not None:
        gate = tl.where(gate > A.limit, A.limit, gate)
        up = tl.where(up > A.limit, A.limit, tl.where(up < -A.limit, -A.limit, up))
    if A.up_offset != 0:
        up += A.up_offset
    return up * tl.fdiv(gate, 1 + tl.exp2(gate * (-1.4426950408889634 * A.alpha)))
