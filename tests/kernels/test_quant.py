import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moeserve
from moeserve.kernels.quant import FP8, QuantFP8
from moeserve.kernels.reference import round_to_fp8

SETTINGS = [
    ("tensor", 128, False),
    ("tensor", 128, True),
    ("token", 128, False),
    ("token", 128, True),
    ("group", 128, False),
    ("group", 32, True),
    ("group", 48, False),
]


def wide_range(*shape):
    x = torch.randn(shape) * torch.exp(3 * torch.randn(shape))
    x[..., 0, :] = 0
    return x


def same(result, expected):
    values, scales = (tensor.cpu() for tensor in result)
    return torch.equal(values.view(torch.uint8), expected[0].view(torch.uint8)) and torch.equal(
        scales, expected[1]
    )


@pytest.mark.parametrize(
    ("amax", "exponent", "byte"),
    [(1.0, -8, 0x78), (1.75, -8, 0x7E), (1.8125, -7, 0x76), (500.0, 1, 0x78), (0.0, -126, 0)],
)
def test_a_power_of_two_scale_is_the_smallest_that_does_not_clip(amax, exponent, byte):
    values, scales = QuantFP8(power_of_two=True)(torch.tensor([[amax, 0.0]]))
    assert scales.tolist() == [[2.0**exponent]]
    assert values.view(torch.uint8).tolist() == [[byte, 0]]


def test_scale_shapes_follow_the_granularity():
    x = torch.randn(2, 3, 200)
    shapes = [QuantFP8(name)(x)[1].shape for name in ("tensor", "token", "group")]
    assert shapes == [(1,), (2, 3, 1), (2, 3, 2)]
    assert QuantFP8("tensor")(x[:0])[0].shape == (0, 3, 200)


@pytest.mark.parametrize("scale", [torch.tensor(0.5), 0.5])
def test_a_static_scale_is_used_as_given_and_saturates(scale):
    values, scales = QuantFP8("tensor")(torch.tensor([1.0, -1e6]), scale)
    assert (values.float().tolist(), scales.tolist()) == ([2.0, -448.0], [0.5])


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_triton_gives_the_same_bytes(device, setting):
    op = QuantFP8(*setting)
    for dtype, columns in ((torch.bfloat16, 256), (torch.float32, 203)):
        x = wide_range(2, 5, columns).to(dtype)
        assert same(op.forward_triton(x.to(device)), op.forward_torch(x))


def test_triton_gives_the_same_bytes_for_static_scales_and_long_rows(device):
    x, scale = wide_range(2, 20_000).clamp(-6e4, 6e4).half(), torch.tensor(0.37)
    static, token = QuantFP8("tensor"), QuantFP8("token")
    assert same(static.forward_triton(x.to(device), scale), static.forward_torch(x, scale))
    assert same(token.forward_triton(x.to(device)), token.forward_torch(x))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_quick_division_gives_the_same_bytes_on_millions_of_values(dtype):
    x, op = wide_range(4096, 4096).to(dtype), QuantFP8("group", 8)
    x[1] = -0.0
    assert same(op(x.cuda()), op(x))


@pytest.mark.parametrize("power_of_two", [False, True])
def test_a_value_that_is_not_finite_spoils_only_its_own_token(device, power_of_two):
    x = torch.randn(3, 64, device=device)
    x[0, 5], x[1, 9] = torch.nan, -torch.inf
    op = QuantFP8("token", power_of_two=power_of_two)
    for values, scales in (op.forward_torch(x), op.forward_triton(x)):
        assert values.float()[:2].isnan().all() and scales[:2].isnan().all()
        assert torch.allclose(values.float()[2] * scales[2], x[2], rtol=0.07, atol=1e-4)


@pytest.mark.slow
def test_it_compiles_as_one_graph():
    x = wide_range(6, 200)
    ops = [QuantFP8("tensor"), QuantFP8("token"), QuantFP8("group", power_of_two=True)]
    results = torch.compile(lambda x: [op(x) for op in ops], fullgraph=True)(x)
    assert all(same(result, op(x)) for result, op in zip(results, ops, strict=True))


@given(st.lists(st.floats(-(2.0**120), 2.0**120, width=32), min_size=1, max_size=40))
def test_rounding_in_fp32_equals_the_cast(numbers):
    x = torch.tensor([numbers])
    values, scales = QuantFP8("group", 8, power_of_two=True)(x)
    assert values.dtype == FP8
    expected = values.float() * scales.repeat_interleave(8, -1)[:, : len(numbers)]
    assert torch.equal(round_to_fp8(x, 8), expected)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: QuantFP8("row"), "granularity 'row'"),
        (lambda: QuantFP8("group", 0), "group_size 0"),
        (lambda: QuantFP8()(torch.ones(2, 2, dtype=torch.int64)), "int64"),
        (lambda: QuantFP8("token")(torch.ones(2, 2), torch.ones(1)), "static scale"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(moeserve.InvalidRequest, match=cause):
        call()
