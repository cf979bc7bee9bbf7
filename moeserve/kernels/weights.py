"""Weights in the layouts that the kernels read."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeserve.spec.scheme import BLOCK, MX_GROUP, Layout


@dataclass(frozen=True)
class Matrix:
    """A projection `[N, K]` = `[out, in]`, or a stack of them `[E, N, K]`.

    A scale multiplies its stored values. `scales` has the same leading dimension, then:
    BLOCK `[ceil(N/128), ceil(K/128)]` fp32; ROW `[N, 1]` fp32; MX `[N, ceil(K/32)]` uint8.
    """

    layout: Layout
    values: Tensor  # e4m3; bf16 in the BF16 layout
    scales: Tensor | None = None

    def __getitem__(self, experts: int | slice | None) -> "Matrix":
        """Index a stack's leading dimension."""
        scales = None if self.scales is None else self.scales[experts]
        return Matrix(self.layout, self.values[experts], scales)

    def dequantize(self) -> Tensor:
        """The weights in fp32."""
        values = self.values.float()
        if self.scales is None:
            return values
        rows, columns = values.shape[-2:]
        scales = self.scales
        if self.layout is Layout.BLOCK:
            scales = scales.repeat_interleave(BLOCK, -2)[..., :rows, :]
            scales = scales.repeat_interleave(BLOCK, -1)[..., :columns]
        elif self.layout is Layout.MX:
            scales = scales.view(torch.float8_e8m0fnu).float()
            scales = scales.repeat_interleave(MX_GROUP, -1)[..., :columns]
        return values.mul_(scales)


@dataclass(frozen=True)
class ExpertWeights:
    """One slice, I rows wide, of E experts of a layer. The three share a layout."""

    gate: Matrix  # [E, I, H]
    up: Matrix  # [E, I, H]
    down: Matrix  # [E, H, I]
    gate_bias: Tensor | None = None  # [E, I] fp32
    up_bias: Tensor | None = None  # [E, I] fp32
    down_bias: Tensor | None = None  # [E, H] fp32; on an expert's first slice only
