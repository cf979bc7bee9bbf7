"""Microscaling (MX) numbers: power-of-two scale bytes, and 4-bit values."""

import torch
from torch import Tensor

from moeserve.spec.scheme import ScaleRule

NAN_SCALE = 255

_E4M3_EXPONENT = 8  # e4m3's largest value, 448, is 1.75 * 2^8
_FRACTION_BITS = 23  # of fp32

# A rule raises the exponent by one from this mantissa up. Adding the rest of the way to 2.0 to a
# number's bits does that, as a carry.
_ULP = 2.0**-_FRACTION_BITS
_RAISED_FROM = {
    ScaleRule.FLOOR: 2.0,
    ScaleRule.CEIL: 1.0 + _ULP,
    ScaleRule.EVEN: 1.9375,
    ScaleRule.RCEIL: 1.75 + _ULP,
}

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def scale_bytes(amax: Tensor, rule: ScaleRule = ScaleRule.RCEIL) -> Tensor:
    """The e8m0 scale, as uint8, for e4m3 values of largest magnitude `amax`; NaN if not finite."""
    carry = int((2.0 - _RAISED_FROM[rule]) / _ULP)
    exponents = (amax.float().view(torch.int32) + carry) >> _FRACTION_BITS
    exponents = (exponents - _E4M3_EXPONENT).clamp_(min=0)
    return exponents.masked_fill_(~amax.isfinite(), NAN_SCALE).to(torch.uint8)


def decode_scales(scales: Tensor) -> Tensor:
    """e8m0 bytes as fp32."""
    return scales.view(torch.float8_e8m0fnu).float()


def unpack_mxfp4(packed: Tensor) -> Tensor:
    """`[..., K/2]` uint8, low nibble first, as `[..., K]` e4m3, which holds every e2m1 value."""
    magnitudes = torch.tensor(_E2M1, device=packed.device)
    codes = torch.cat([magnitudes, -magnitudes]).to(torch.float8_e4m3fn).view(torch.uint8)
    pairs = torch.stack([codes.repeat(16), codes.repeat_interleave(16)], -1).view(torch.int16)
    unpacked = pairs.flatten().index_select(0, packed.flatten().int())
    return unpacked.view(packed.shape).view(torch.float8_e4m3fn)
