"""16-bit checkpoints, quantized at load."""

import pytest
import torch

from moeserve import InvalidRequest
from moeserve.checkpoint.source import Checkpoint
from moeserve.kernels.reference import exact_experts, relative_error
from moeserve.kernels.weights import quantize
from moeserve.spec.scheme import Format, ScaleRule
from tests import synthetic
from tests.checkpoint.checks import served, whole

TARGETS = ["fp8-block", "fp8-channel", "fp8-tensor", "mxfp8"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """One weight in each matrix's first slice is so large that a scale over it flushes others."""
    model = synthetic.build("bf16", layers=1, hidden=160, intermediate=336)
    for tensor in model.tensors.values():
        tensor[0, 0] = 1000
    for stack in model.weights[0]:
        stack[:, 0, 0] = 1000
    return model.save(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("quant", TARGETS)
def test_the_weights_do_not_depend_on_shards_or_tp(model, quant):
    checkpoint = Checkpoint.open(model.folder, quant=quant)
    expected = [quantize(stack, Format(quant)).dequantize() for stack in model.weights[0]]
    for tp in (1, 2, 3):
        assert all(map(torch.equal, whole(checkpoint, 0, tp), expected))
    alone = checkpoint.read(0, [5], range(256, 336))
    assert torch.equal(alone.down.dequantize()[0], expected[2][5, :, 256:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("quant", [*TARGETS, "bf16"])
def test_any_float_type_is_served_in_the_format_asked(tmp_path, quant, dtype):
    model = synthetic.build("bf16", layers=1)
    model.tensors = {name: tensor.to(dtype) for name, tensor in model.tensors.items()}
    checkpoint, batch = Checkpoint.open(model.save(tmp_path).folder, quant=quant), model.batch()
    assert (checkpoint.stored.format, checkpoint.spec.format) == ("bf16", quant)
    for read, true in zip(whole(checkpoint, 0), model.weights[0], strict=True):
        assert relative_error(read, true) < (1e-6 if quant == "bf16" else 0.028)
    reference = exact_experts(checkpoint.spec, checkpoint.read(0, range(8)), *batch)
    error = relative_error(served(checkpoint, batch)[0], reference)
    assert error <= (0.01 if quant == "bf16" else 0.06)


def test_auto_means_fp8_block_for_a_16_bit_model(model):
    assert Checkpoint.open(model.folder).spec.format == "fp8-block"


@pytest.mark.parametrize("rule", ScaleRule)
def test_the_scale_rule_reaches_the_weights(model, rule):
    read = Checkpoint.open(model.folder, quant="mxfp8", mx_scale_rule=rule).read(0, range(8)).up
    for other in ScaleRule:
        scales = quantize(model.weights[0][1], Format.MXFP8, other).scales
        assert torch.equal(read.scales, scales) is (other is rule)


@pytest.mark.parametrize(
    ("stored", "options", "message"),
    [
        ("fp8-block", {"quant": "mxfp8"}, "never quantized twice"),
        ("mxfp4", {"quant": "bf16"}, "stored as mxfp4"),
        ("bf16", {"quant": "mxfp4"}, "needs a checkpoint stored as mxfp4"),
        ("bf16", {"quant": "int8"}, "--quant int8 is unknown; use one of auto, fp8-block"),
        ("bf16", {"quant": "mxfp8", "mx_scale_rule": "round"}, "floor, ceil, even, rceil"),
        ("bf16", {"mx_scale_rule": "floor"}, "applies only to --quant mxfp8"),
        ("mxfp8", {"quant": "mxfp8", "mx_scale_rule": "floor"}, "on a 16-bit checkpoint"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(tmp_path, stored, options, message):
    with pytest.raises(InvalidRequest, match=message):
        Checkpoint.open(synthetic.write(tmp_path, stored, layers=1, experts=2).folder, **options)


def test_naming_a_mixed_checkpoints_own_format_leaves_its_16_bit_layers(tmp_path):
    synthetic.write(tmp_path, "mxfp8", layers=3, bf16_layers=[0, 1])
    layers = Checkpoint.open(tmp_path, quant="mxfp8").spec.layers
    assert [scheme.format for scheme in layers.values()] == ["bf16", "bf16", "mxfp8"]
