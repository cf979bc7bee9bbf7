"""Quantization of activations to e4m3."""

from typing import Literal, get_args

import torch
from torch import Tensor

from moeserve.errors import InvalidRequest

Granularity = Literal["tensor", "token", "group"]
Scale = Tensor | float | None  # a static one, if any

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MIN_SCALE = 2.0**-126  # the smallest normal fp32, so that zeros never give 0 / 0
_INPUT_TYPES = (torch.bfloat16, torch.float16, torch.float32)


def scale_for(amax: Tensor, power_of_two: bool) -> Tensor:
    """The smallest scale that brings fp32 `amax` into e4m3's range; NaN if it is not finite."""
    if power_of_two:
        # 448 is 1.75 * 2^8, and the addition carries exactly when the mantissa passes 1.75.
        bits = (amax.view(torch.int32) + (0x1FFFFF - (8 << 23))) & ~0x7FFFFF
        scale = bits.view(torch.float32)
    else:
        scale = amax * (1 / FP8_MAX)
    return torch.where(amax < torch.inf, scale.clamp(min=MIN_SCALE), torch.nan)


def split_groups(x: Tensor, size: int) -> Tensor:
    """`[..., K]` as `[..., groups, size]`, the last group padded with zeros."""
    if padding := -x.shape[-1] % size:
        x = torch.nn.functional.pad(x, (0, padding))
    return x.unflatten(-1, (x.shape[-1] // size, size))


class QuantFP8(torch.nn.Module):
    """`values, scales = QuantFP8(...)(x)`, such that `values * scales` approximates `x` `[..., K]`.

    The fp32 scales are `[1]` per tensor, `[..., 1]` per token and `[..., ceil(K / group_size)]`
    per group. Passing `scale` makes per-tensor quantization static. A NaN or infinity turns what
    shares its dynamic scale into NaN.
    """

    def __init__(
        self, granularity: Granularity = "token", group_size: int = 128, power_of_two: bool = False
    ) -> None:
        super().__init__()
        if granularity not in get_args(Granularity):
            raise InvalidRequest(f"granularity {granularity!r} is not tensor, token or group")
        if group_size < 1:
            raise InvalidRequest(f"group_size {group_size} must be positive")
        self.granularity = granularity
        self.group_size = group_size
        self.power_of_two = power_of_two

    def forward(self, x: Tensor, scale: Scale = None) -> tuple[Tensor, Tensor]:
        # Under torch.compile the torch version fuses with its neighbours.
        if x.is_cuda and x.numel() and not torch.compiler.is_compiling():
            return self.forward_triton(x, scale)
        return self.forward_torch(x, scale)

    def forward_torch(self, x: Tensor, scale: Scale = None) -> tuple[Tensor, Tensor]:
        scale = self._checked(x, scale)
        groups = split_groups(x.float(), self._span(x))
        if scale is None:
            amax = groups.abs().amax(-1)
            if self.granularity == "tensor":
                amax = amax.amax().reshape(1) if x.numel() else amax.new_zeros(1)
            scale = scale_for(amax, self.power_of_two)
        values = (groups / scale.unsqueeze(-1)).clamp(-FP8_MAX, FP8_MAX).flatten(-2)
        return values[..., : x.shape[-1]].to(FP8), scale

    def forward_triton(self, x: Tensor, scale: Scale = None) -> tuple[Tensor, Tensor]:
        from moeserve.kernels.quant_kernel import quantize_groups, quantize_tensor

        scale = self._checked(x, scale)
        if self.granularity == "tensor":
            return quantize_tensor(x.contiguous(), scale, self.power_of_two)
        return quantize_groups(x.contiguous(), self._span(x), self.power_of_two)

    def _span(self, x: Tensor) -> int:
        return self.group_size if self.granularity == "group" else x.shape[-1]

    def _checked(self, x: Tensor, scale: Scale) -> Tensor | None:
        if x.dtype not in _INPUT_TYPES or x.ndim == 0 or x.shape[-1] == 0:
            raise InvalidRequest(
                f"x is {x.dtype} {list(x.shape)}; pass bf16, fp16 or fp32 of shape [..., K]"
            )
        if scale is None:
            return None
        scale = torch.as_tensor(scale, dtype=torch.float32)
        if self.granularity != "tensor" or self.power_of_two or scale.numel() != 1:
            raise InvalidRequest(
                "a static scale is one value, used as given: "
                "it needs granularity='tensor' and power_of_two=False"
            )
        return scale.to(x.device).reshape(1)
