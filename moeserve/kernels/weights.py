"""Weights in the layouts that the kernels read."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeserve.kernels.mx import decode_scales, scale_bytes
from moeserve.spec.scheme import BLOCK, LAYOUTS, MX_GROUP, Format, Layout, ScaleRule, scale_cell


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

    def to(self, device: torch.device | str) -> "Matrix":
        scales = None if self.scales is None else self.scales.to(device)
        return Matrix(self.layout, self.values.to(device), scales)

    def dequantize(self) -> Tensor:
        """The weights in fp32."""
        if self.scales is None:
            return self.values.float()
        rows, columns = self.values.shape[-2:]
        values, scales = _widen(self.values), self.scales
        if self.layout is Layout.ROW:
            return values.mul_(scales)
        if self.layout is Layout.BLOCK:
            scales, width = scales.repeat_interleave(BLOCK, -2)[..., :rows, :], BLOCK
        else:
            scales, width = decode_scales(scales), MX_GROUP
        whole = columns // width
        groups = values[..., : whole * width].unflatten(-1, (whole, width))
        groups.mul_(scales[..., :whole, None])
        if columns % width:
            values[..., whole * width :].mul_(scales[..., whole : whole + 1])
        return values


@dataclass(frozen=True)
class ExpertWeights:
    """One slice, I rows wide, of E experts of a layer. The three share a layout."""

    gate: Matrix  # [E, I, H]
    up: Matrix  # [E, I, H]
    down: Matrix  # [E, H, I]
    gate_bias: Tensor | None = None  # [E, I] fp32
    up_bias: Tensor | None = None  # [E, I] fp32
    down_bias: Tensor | None = None  # [E, H] fp32; on an expert's first slice only


def largest_magnitudes(weight: Tensor, format: Format) -> Tensor:
    """For `[..., N, K]`, the largest magnitude that each of the format's scales has to cover."""
    return _amax(_cells(weight, format))


def quantize(
    weight: Tensor,  # [..., N, K]
    format: Format,
    rule: ScaleRule = ScaleRule.RCEIL,
    amax: Tensor | None = None,  # `largest_magnitudes` of a matrix that `weight` is a slice of
) -> Matrix:
    """Round to e4m3 under power-of-two scales.

    Those cost a floating-point format no precision, make the bytes the same on every device, and
    let the GPU keep scales out of its inner loop. A value that is not finite gets a NaN scale.
    """
    if format is Format.BF16:
        return Matrix(Layout.BF16, weight.bfloat16())
    rows, columns = weight.shape[-2:]
    # Scaling by a power of two is exact in bf16, but can leave fp16's range.
    cells = _cells(weight.float() if weight.dtype == torch.float16 else weight, format)
    exponents = scale_bytes(_amax(cells) if amax is None else amax, rule)
    inverses = decode_scales(254 - exponents).to(cells.dtype)
    scaled = cells * inverses[..., :, None, :, None]
    if rule is not ScaleRule.RCEIL:
        scaled.clamp_(-448, 448)
    values = scaled.to(torch.float8_e4m3fn).flatten(-2).flatten(-3, -2)[..., :rows, :columns]
    layout = LAYOUTS[format]
    scales = exponents if layout is Layout.MX else decode_scales(exponents)
    if layout is Layout.ROW:
        scales = scales.expand(*weight.shape[:-1], 1)
    return Matrix(layout, values.contiguous(), scales.contiguous())


def _cells(weight: Tensor, format: Format) -> Tensor:
    """`[..., N, K]` as `[..., cells down, cell height, cells across, cell width]`, zero-padded."""
    rows, columns = weight.shape[-2:]
    height, width = scale_cell(format, rows, columns)
    if rows % height or columns % width:
        weight = pad(weight, (0, -columns % width, 0, -rows % height))
    return weight.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))


def _amax(cells: Tensor) -> Tensor:
    """Without its sign a float orders like its bits, and a CPU compares integers much faster."""
    integer = torch.int16 if cells.itemsize == 2 else torch.int32
    magnitudes = cells.view(integer) & torch.iinfo(integer).max
    return magnitudes.amax(-1).amax(-2).view(cells.dtype)


def _widen(values: Tensor) -> Tensor:
    """e4m3 as fp32.

    A CPU casts FP8 one element at a time. Moved into an fp16, the same bits are the value over
    256, and that cast is vectorised: 20 times faster, but blind to e4m3's two NaN codes.
    """
    if not values.is_cpu or not values.numel():
        return values.float()
    codes = values.view(torch.int8)
    if codes.max() == 0x7F or values.view(torch.uint8).max() == 0xFF:
        return values.float()
    halves = codes.short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return halves.view(torch.float16).float().mul_(256)
