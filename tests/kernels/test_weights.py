import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moeserve.kernels.mx import NAN_SCALE, decode_scales, scale_bytes, unpack_mxfp4
from moeserve.kernels.weights import Matrix, quantize
from moeserve.spec.scheme import Format, Layout, ScaleRule

TARGETS = [Format.FP8_BLOCK, Format.FP8_CHANNEL, Format.FP8_TENSOR, Format.MXFP8]


@pytest.mark.parametrize(
    ("amax", "expected"),  # a scale byte and the element's code, for floor, ceil, even and rceil
    [
        (0.0, [(0, 0x00)] * 4),
        (0.02, [(113, 0x7A), (114, 0x72), (113, 0x7A), (113, 0x7A)]),
        (1.0, [(119, 0x78)] * 4),
        (1.75, [(119, 0x7E), (120, 0x76), (119, 0x7E), (119, 0x7E)]),
        (1.8125, [(119, 0x7E), (120, 0x76), (119, 0x7E), (120, 0x76)]),
        (1.9375, [(119, 0x7E), (120, 0x78), (120, 0x78), (120, 0x78)]),
        (500.0, [(127, 0x7E), (128, 0x78), (128, 0x78), (128, 0x78)]),
    ],
)
def test_the_scale_rules_at_their_edges(amax, expected):
    group = torch.zeros(1, 32).index_fill_(1, torch.tensor([5]), amax)
    matrices = [quantize(group, Format.MXFP8, rule) for rule in ScaleRule]
    assert [(int(m.scales), int(m.values.view(torch.uint8)[0, 5])) for m in matrices] == expected


@given(st.floats(2.0**-100, 2.0**100, width=32))
def test_rceil_is_the_smallest_scale_that_clips_nothing(amax):
    scale = float(decode_scales(scale_bytes(torch.tensor(amax))))
    assert 224 < amax / scale <= 448


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_value_that_is_not_finite_gets_a_nan_scale(value):
    assert [int(scale_bytes(torch.tensor(value), rule)) for rule in ScaleRule] == [NAN_SCALE] * 4


def test_mxfp4_unpacks_exactly_with_the_low_nibble_first():
    packed = torch.tensor([[0xF1, 0x52, 0x80, 0x76], [0x43, 0xA9, 0xCB, 0xED]], dtype=torch.uint8)
    assert unpack_mxfp4(packed).float().tolist() == [
        [0.5, -6, 1, 3, 0, -0.0, 4, 6],
        [1.5, 2, -0.5, -1, -1.5, -2, -3, -4],
    ]


@pytest.mark.parametrize("left_out", [(), (0x7F,), (0xFF,), (0x7F, 0xFF)])
def test_every_e4m3_code_dequantizes_as_torch_casts_it(left_out):
    codes = torch.tensor([[code for code in range(256) if code not in left_out]], dtype=torch.uint8)
    values = codes.view(torch.float8_e4m3fn)
    widened = Matrix(Layout.ROW, values, torch.ones(1, 1)).dequantize()
    torch.testing.assert_close(widened, values.float(), rtol=0, atol=0, equal_nan=True)


@given(
    st.sampled_from(TARGETS),
    st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    st.integers(1, 300),
    st.integers(1, 300),
    st.integers(-12, 12),
)
def test_quantizing_moves_no_weight_by_more_than_half_a_step(format, dtype, rows, columns, power):
    weight = (torch.randn(2, rows, columns) * 2.0**power).to(dtype)
    error = (quantize(weight, format).dequantize() - weight.float()).abs()
    smallest_step = weight.float().abs().max() / 224 * 2.0**-9
    assert (error <= (weight.float().abs() / 16).clamp(min=smallest_step / 2)).all()
