import io
from collections import OrderedDict

import pytest
import torch

import moeserve
from moeserve.bench.shapes import random_matrix
from moeserve.kernels.dense import FusedLinear
from moeserve.kernels.quant import FP8
from moeserve.kernels.reference import relative_error, round_to_fp8
from moeserve.kernels.weights import Matrix
from moeserve.spec.scheme import Layout

QUANTIZED = [Layout.BLOCK, Layout.ROW, Layout.MX]


def expected(matrix, bias, x, fp8_activations):
    x = round_to_fp8(x, x.shape[-1]) if fp8_activations else x
    return x.double().cpu() @ matrix.dequantize().double().T + bias


@pytest.mark.parametrize("layout", QUANTIZED)
@pytest.mark.parametrize("fp8_activations", [True, False])
def test_the_module_keeps_its_input_s_shape_and_type(layout, fp8_activations):
    matrix, bias = random_matrix(layout, 1, 200, 160, "cpu")[0], torch.randn(200)
    layer, x = moeserve.QuantLinear(matrix, bias, fp8_activations), torch.randn(2, 3, 160).half()
    assert (layer(x).shape, layer(x).dtype) == ((2, 3, 200), torch.float16)
    assert relative_error(layer(x), expected(matrix, bias, x, fp8_activations)) < 0.005
    assert layer(x[:0]).shape == (0, 3, 200)
    with pytest.raises(moeserve.InvalidRequest, match="160"):
        layer(x[..., :100])


def random_layer(layout=Layout.BLOCK):
    return moeserve.QuantLinear(random_matrix(layout, 1, 200, 160, "cpu")[0], torch.randn(200))


def saved_and_loaded(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("layout", list(Layout))
def test_a_used_layer_keeps_its_weights_when_it_is_cast_saved_or_loaded(layout):
    layer, other, x = random_layer(layout), random_layer(layout), torch.randn(3, 160)
    y = layer(x)
    assert not torch.equal(other(x), y)
    other.load_state_dict(saved_and_loaded(layer.half().state_dict()))
    assert torch.equal(other(x), y)
    assert torch.equal(saved_and_loaded(layer)(x), y)
    with pytest.raises(RuntimeError, match="values"):
        other.load_state_dict({})


def test_a_state_dict_of_version_1_loads_and_leaves_the_weights():
    layer, x, state = random_layer(), torch.randn(3, 160), OrderedDict()
    state._metadata, y = {"": {"version": 1}}, layer(x)
    layer.load_state_dict(state)
    assert torch.equal(layer(x), y)


@pytest.mark.parametrize("layout", QUANTIZED)
@pytest.mark.parametrize("fp8_activations", [True, False])
def test_the_kernel_matches_on_ragged_sizes(device, layout, fp8_activations):
    matrix, bias = random_matrix(layout, 1, 200, 160, "cpu")[0], torch.randn(200)
    for rows in (1, 21) if device.type == "cpu" else (1, 21, 300, 9001):
        x = torch.randn(rows, 160, device=device).bfloat16()
        y = FusedLinear(matrix, bias, fp8_activations, device)(x)
        assert relative_error(y, expected(matrix, bias, x, fp8_activations)) < 0.005


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [Layout.BLOCK, Layout.ROW])
@pytest.mark.parametrize("inputs", [256, 2048, 7168, 14336])
def test_the_short_fp8_accumulator_stays_within_its_bounds(layout, inputs):
    kinds = {
        "zero-mean": (lambda *shape: torch.randn(shape), 0.015),
        "correlated": (lambda *shape: torch.randn(shape) + 0.5, 0.015),  # a cosine of 0.2
        "positive": (lambda *shape: torch.randn(shape).abs(), 0.04),
    }
    scales = random_matrix(layout, 1, 1024, inputs, "cpu")[0].scales
    for kind, (draw, bound) in kinds.items():
        matrix = Matrix(layout, (draw(1024, inputs) * 64).clamp(max=448).to(FP8), scales)
        layer = moeserve.QuantLinear(matrix)
        for rows in (8, 8192):
            x = draw(8, inputs).bfloat16()
            y = layer(x.cuda().repeat(rows // 8, 1))[-8:]
            assert relative_error(y, expected(matrix, 0, x, True)) < bound, kind


@pytest.mark.gpu
def test_rows_that_take_two_tile_heights_are_all_computed():
    matrix, x = random_matrix(Layout.ROW, 1, 1536, 256, "cpu")[0], torch.randn(4001, 256).bfloat16()
    y = moeserve.QuantLinear(matrix)(x.cuda()).cpu()
    assert (y - expected(matrix, 0, x, True)).norm(dim=1).max() < 0.01 * y.norm(dim=1).min()
