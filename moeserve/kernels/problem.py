"""What a GEMM kernel is told: `Gemm` when it is compiled, `Operands` when it runs."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moeserve.kernels.arena import Projection
from moeserve.kernels.gpu import Gpu
from moeserve.spec.model import Activation
from moeserve.spec.scheme import Layout


@dataclass(frozen=True)
class Gemm:
    """A gate/up GEMM has an `activation`; a down GEMM only a `top_k`; a linear layer neither."""

    n: int  # padded
    k: int
    inputs: int  # not padded
    outputs: int
    block_scales: bool  # else a scale per row
    mx_scales: bool  # and one per 32 inputs besides
    fp8_activations: bool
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


class Operands(NamedTuple):
    """A pair is a token and one of its experts, numbered `token * top_k + choice`.

    Rows are the pairs sorted by expert; in a linear layer they are the tokens.
    """

    a: Tensor  # [tokens, K]; down: [rows, K]
    a_scales: Tensor  # [rows] fp32; down: [rows, K/128]
    w: Tensor  # the fields of `Projection`
    w_scales: Tensor
    w_groups: Tensor | None
    bias: Tensor | None
    out: Tensor  # gate/up: [rows, N/2]; down: [pairs, outputs]; linear: [rows, outputs]
    out_scales: Tensor | None  # gate/up: [rows, N/256] fp32
    pairs: Tensor | None  # [rows] int32
    blocks: Tensor | None  # see `route.py`


def describe_gemm(weights: Projection, gpu: Gpu, exact_mx: bool, fp8_activations: bool) -> Gemm:
    return Gemm(
        *(weights.n, weights.k, weights.columns, weights.rows),
        block_scales=weights.layout is Layout.BLOCK,
        mx_scales=exact_mx and weights.groups is not None,
        fp8_activations=fp8_activations,
        fp8=gpu.fp8,
        chains=gpu.chains,
    )


def activation_type(layout: Layout, gpu: Gpu, exact_mx: bool, fp8_activations: bool) -> torch.dtype:
    """What the tensor cores multiply. uint8 holds e4m3, a type that Triton lacks on older GPUs.

    Scaled activations fit fp16, to which e4m3 converts fastest; MX scales need bf16's range.
    """
    if layout is Layout.BF16 or exact_mx:
        return torch.bfloat16
    return torch.uint8 if fp8_activations and gpu.fp8 else torch.float16
