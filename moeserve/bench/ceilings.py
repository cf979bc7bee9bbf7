"""What a GPU can do at best, measured, and the floor that follows for an expert layer."""

from dataclasses import dataclass
from functools import cache, partial

import torch
import triton
import triton.language as tl

from moeserve.bench.timer import REST_SECONDS, median_us
from moeserve.kernels.gpu import describe_gpu
from moeserve.kernels.quant import FP8

SIDE = 8192


@dataclass(frozen=True)
class Ceilings:
    read: float  # bytes per µs
    fp8: float  # operations per µs, in cuBLAS; the bf16 rate on a GPU without FP8
    bf16: float

    def floor_us(self, moved: float, operations: float, fp8: bool) -> float:
        return max(moved / self.read, operations / (self.fp8 if fp8 else self.bf16))


@triton.jit
def _read_kernel(x: tl.tensor, out: tl.tensor, SIDE: tl.constexpr) -> None:
    row = tl.program_id(0)
    tl.store(out + row, tl.sum(tl.load(x + row * SIDE + tl.arange(0, SIDE))))


@cache
def measure_ceilings(device: torch.device) -> Ceilings:
    x = torch.randn(4 * SIDE, SIDE, device=device)
    sums, one = x.new_empty(len(x)), x.new_ones(1)
    reads = [lambda: _read_kernel[(len(x),)](x, sums, SIDE, num_warps=8)] * 4
    a, b = x[: 2 * SIDE].bfloat16().split(SIDE)
    bf16_product = fp8_product = partial(torch.mm, a, b.T)
    if describe_gpu(device).fp8:
        p, q = a.to(FP8), b.to(FP8).T
        fp8_product = partial(torch._scaled_mm, p, q, one, one, out_dtype=a.dtype)
    (read,) = median_us([reads], device)
    fp8, bf16 = median_us([[fp8_product] * 2, [bf16_product] * 2], device, REST_SECONDS)
    return Ceilings(x.nbytes / read, 2 * SIDE**3 / fp8, 2 * SIDE**3 / bf16)
