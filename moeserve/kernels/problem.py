"""What a GEMM kernel is told: `Gemm` when it is compiled, `Operands` when it runs."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from moeserve.kernels.arena import Projection
from moeserve.kernels.gpu import Gpu
from moeserve.spec.model import Activation
from moeserve.spec.scheme import BLOCK, Layout


@dataclass(frozen=True)
class Gemm:
    """A gate/up GEMM has an `activation`; a down GEMM only a `top_k`; a linear layer neither."""

    n: int  # padded
    k: int
    inputs: int  # not padded
    outputs: int
    row_scales: bool  # which of the weights' scales apply
    block_scales: bool
    mx_scales: bool
    fp8_activations: bool
    weight_bytes: int
    activation_bytes: int
    fp8: bool  # `Gpu.fp8`
    chains: bool  # `Gpu.chains`
    top_k: int = 0
    activation: Activation | None = None
    weight_on_input: bool = False

    @property
    def gated(self) -> bool:
        return self.activation is not None

    @property
    def down(self) -> bool:
        return self.top_k > 0 and not self.gated

    @property
    def planes(self) -> int:
        """Hopper takes a 16-bit activation as two e4m3 terms in two rows, which its kernel adds.

        That costs what 16-bit arithmetic does, and the weights need no converting.
        """
        return 2 if self.activation_bytes == 1 and not self.fp8_activations else 1

    @property
    def options(self) -> dict[str, bool]:
        """For the launch of each of its kernels."""
        return {"launch_pdl": self.chains, "enable_fp_fusion": True}


class Operands(NamedTuple):
    """A pair is a token and one of its experts, numbered `token * top_k + choice`.

    Rows are the pairs sorted by expert; in a linear layer they are the tokens.
    """

    a: Tensor  # [tokens, planes, K]; down: [rows, planes, K]
    a_scales: Tensor  # [rows] fp32; down: [rows, scale_stride(K)]
    w: Tensor  # the fields of `Projection`
    w_rows: Tensor | None
    w_blocks: Tensor | None
    w_groups: Tensor | None
    bias: Tensor | None
    out: Tensor  # gate/up: [rows, planes, N/2]; down: [pairs, outputs]; linear: [rows, outputs]
    out_scales: Tensor | None = None  # gate/up: [rows, scale_stride(N/2)] fp32
    pairs: Tensor | None = None  # [rows] int32
    blocks: Tensor | None = None  # see `route.py`
    written: Tensor | None = (
        None  # [rows] int32: at a block's first row, its finished gate/up parts
    )


@triton.constexpr_function
def scale_stride(inputs: int) -> int:
    """A row's scales fill whole 32-byte sectors, so that reading them caches no unwritten ones."""
    return -(-inputs // (8 * BLOCK)) * 8


def describe_gemm(weights: Projection, gpu: Gpu, exact: bool, fp8_activations: bool) -> Gemm:
    return Gemm(
        *(weights.n, weights.k, weights.columns, weights.rows),
        row_scales=weights.row_scales is not None,
        block_scales=weights.block_scales is not None and (exact or weights.row_scales is None),
        mx_scales=weights.mx_scales is not None and exact,
        fp8_activations=fp8_activations,
        weight_bytes=weights.values.itemsize,
        activation_bytes=activation_type(weights.layout, gpu, exact, fp8_activations).itemsize,
        fp8=gpu.fp8,
        chains=gpu.chains,
    )


def activation_type(layout: Layout, gpu: Gpu, exact: bool, fp8_activations: bool) -> torch.dtype:
    """What the tensor cores multiply. uint8 holds e4m3, a type that Triton lacks on older GPUs.

    Scaled activations fit fp16, to which e4m3 converts fastest; MX scales need bf16's range.
    """
    if layout is Layout.BF16 or (layout is Layout.MX and exact):
        return torch.bfloat16
    return torch.uint8 if gpu.capability == 90 or (fp8_activations and gpu.fp8) else torch.float16
