"""`QuantFP8` in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeserve.kernels.gpu import describe_gpu
from moeserve.kernels.primitives import FP8_MAX, inverse, magnitude, narrow, remainder, scale_for
from moeserve.kernels.quant import FP8

FLAT = 8192  # elements per program of the per-tensor kernels
_FLAT_OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}


def span_width(span: int) -> int:
    """Columns that a program holds at once. A longer span is read twice."""
    return min(triton.next_power_of_2(span), 16384)


def span_warps(elements: int) -> int:
    return min(max(elements // 1024, 2), 16)


@triton.jit
def _divide(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """`x / scale` for a dynamic scale: the rounded reciprocal, then one correction. This is IEEE
    division without its range checks, which would make the kernel wait on arithmetic."""
    reciprocal = tl.div_rn(1.0, scale)
    guess = x * reciprocal
    return tl.fma(tl.fma(guess, scale, x * -1.0), reciprocal * -1.0, guess)


@triton.jit
def quantize_spans(
    x: tl.tensor,  # [rows, K]
    out: tl.tensor,  # [rows, PLANES, PADDED]; columns past K become zeros
    scales: tl.tensor,  # [rows, ceil(PADDED / SPAN)]
    spans: tl.tensor,  # which of the scales to compute
    live: tl.tensor,
    K: tl.constexpr,
    PADDED: tl.constexpr,
    SPAN: tl.constexpr,
    WIDTH: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    ROUND: tl.constexpr,
    FP8: tl.constexpr,
) -> None:
    PLANES: tl.constexpr = 2 if out.dtype.element_ty == tl.uint8 and not ROUND else 1
    PER_ROW: tl.constexpr = (PADDED + SPAN - 1) // SPAN
    row = (spans // PER_ROW).to(tl.int64)[:, None]
    first = (spans % PER_ROW * SPAN)[:, None]
    amax = tl.zeros(spans.shape, tl.int32)
    for start in range(0, SPAN, WIDTH):
        at = start + tl.arange(0, WIDTH)[None, :]
        inside = live[:, None] & (at < SPAN)
        values = tl.load(x + row * K + first + at, inside & (first + at < K), 0.0).to(tl.float32)
        amax = tl.maximum(amax, tl.max(magnitude(values), 1))
    scale = scale_for(amax, POWER_OF_TWO)
    for start in range(0, SPAN, WIDTH):
        at = start + tl.arange(0, WIDTH)[None, :]
        inside = live[:, None] & (at < SPAN)
        values = tl.load(x + row * K + first + at, inside & (first + at < K), 0.0).to(tl.float32)
        if POWER_OF_TWO:
            values *= inverse(scale)[:, None]
        else:
            values = _divide(values, scale[:, None])
        target, inside = out + row * (PLANES * PADDED) + first + at, inside & (first + at < PADDED)
        tl.store(target, narrow(values, out.dtype.element_ty, ROUND, FP8), inside)
        if PLANES == 2:
            tl.store(target + PADDED, remainder(values), inside)
    tl.store(scales + spans, scale, live)


@triton.jit(do_not_specialize=["count"])
def _groups_kernel(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    count: tl.int64,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    WIDTH: tl.constexpr,
    SPANS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    FP8: tl.constexpr,
) -> None:
    """One program quantizes SPANS groups."""
    spans = tl.program_id(0).to(tl.int64) * SPANS + tl.arange(0, SPANS)
    quantize_spans(x, out, scales, spans, spans < count, K, K, SPAN, WIDTH, POWER_OF_TWO, True, FP8)


@triton.jit
def _amax_kernel(x: tl.tensor, amax: tl.tensor, count: tl.int64, FLAT: tl.constexpr) -> None:
    """One program folds FLAT elements into the tensor's largest magnitude."""
    at = tl.program_id(0).to(tl.int64) * FLAT + tl.arange(0, FLAT)
    values = tl.load(x + at, at < count, 0.0).to(tl.float32)
    tl.atomic_max(amax, tl.max(magnitude(values)), sem="relaxed")


@triton.jit
def _tensor_kernel(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    amax: tl.tensor,  # None for a static scale
    count: tl.int64,
    FLAT: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    FP8: tl.constexpr,
) -> None:
    """One program quantizes FLAT elements, from the end, which `_amax_kernel` left in L2."""
    part = tl.num_programs(0) - 1 - tl.program_id(0)
    at = part.to(tl.int64) * FLAT + tl.arange(0, FLAT)
    values = tl.load(x + at, at < count).to(tl.float32)
    if amax is None:
        values = tl.div_rn(values, tl.load(scales))
        values = tl.where(values > FP8_MAX, FP8_MAX, tl.where(values < -FP8_MAX, -FP8_MAX, values))
    else:
        scale = scale_for(tl.load(amax), POWER_OF_TWO)
        tl.store(scales, scale, part == 0)
        values = _divide(values, scale)
    tl.store(out + at, narrow(values, tl.uint8, True, FP8), at < count)


def quantize_groups(x: Tensor, span: int, power_of_two: bool) -> tuple[Tensor, Tensor]:
    columns = x.shape[-1]
    out = torch.empty_like(x, dtype=torch.uint8)
    scales = x.new_empty((*x.shape[:-1], triton.cdiv(columns, span)), dtype=torch.float32)
    width = span_width(span)
    spans = max(4096 // width, 1)
    with torch.cuda.device_of(x):
        _groups_kernel[(triton.cdiv(scales.numel(), spans),)](
            *(x, out, scales, scales.numel(), columns, span, width, spans, power_of_two),
            describe_gpu(x.device).fp8,
            num_warps=span_warps(spans * width),
            enable_fp_fusion=True,
        )
    return out.view(FP8), scales


def quantize_tensor(x: Tensor, scale: Tensor | None, power_of_two: bool) -> tuple[Tensor, Tensor]:
    out, amax = torch.empty_like(x, dtype=torch.uint8), None
    grid = (triton.cdiv(x.numel(), FLAT),)
    with torch.cuda.device_of(x):
        if scale is None:
            scale, amax = x.new_empty(1, dtype=torch.float32), x.new_zeros(1, dtype=torch.int32)
            _amax_kernel[grid](x, amax, x.numel(), FLAT, **_FLAT_OPTIONS)
        fp8 = describe_gpu(x.device).fp8
        _tensor_kernel[grid](
            x, out, scale, amax, x.numel(), FLAT, power_of_two, fp8, **_FLAT_OPTIONS
        )
    return out.view(FP8), scale
