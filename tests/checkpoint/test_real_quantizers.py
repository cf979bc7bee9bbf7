import pytest
import torch
from safetensors.torch import load_file

from moeserve.checkpoint.naming import expert_names
from moeserve.checkpoint.source import Checkpoint
from moeserve.kernels.reference import exact_experts, relative_error
from moeserve.kernels.weights import quantize
from moeserve.spec.scheme import Format, ScaleRule
from tests import quantizers
from tests.checkpoint.checks import served, whole

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", quantizers.JOBS)
def test_a_real_tools_checkpoint_is_served_close_to_its_source(name):
    tool, family, scheme, format = quantizers.JOBS[name]
    checkpoint = Checkpoint.open(quantizers.folder() / name)
    source = Checkpoint.open(quantizers.folder() / family, quant="bf16")
    spec = checkpoint.spec
    tp = 2 if spec.intermediate > 128 else 1
    ids = torch.rand(32, spec.experts).topk(spec.top_k).indices
    batch = torch.randn(32, spec.hidden).bfloat16(), ids, torch.rand(ids.shape)

    for layer, y in served(checkpoint, batch, tp=tp).items():
        kept = tool == "oneshot" and layer == 1
        weight_only = kept or scheme.endswith("A16") or "WEIGHT_ONLY" in scheme
        assert spec.layers[layer].format == ("bf16" if kept else format)
        assert spec.layers[layer].fp8_activations is not weight_only
        rounding = 0 if kept else 0.13 if format == "mxfp4" else 0.035
        for read, true in zip(whole(checkpoint, layer, tp), whole(source, layer), strict=True):
            assert relative_error(read, true) <= rounding
        weights, original = (each.read(layer, range(spec.experts)) for each in (checkpoint, source))
        for bias in ("gate_bias", "up_bias", "down_bias") if spec.bias else ():
            assert torch.equal(getattr(weights, bias), getattr(original, bias))
        reference = exact_experts(spec, weights, *batch)
        assert relative_error(y, reference) <= (0.01 if weight_only else 0.06)


@pytest.mark.parametrize("name", [name for name in quantizers.JOBS if "modelopt" not in name])
def test_experts_and_linear_layers_dequantize_as_in_the_tools_own_libraries(name):
    checkpoint = Checkpoint.open(quantizers.folder() / name)
    spec = checkpoint.spec
    read = {m: checkpoint.read_linear(m)[0].dequantize() for m in checkpoint.quantized_linears()}
    for layer in (layer for layer, scheme in spec.layers.items() if scheme.format != "bf16"):
        names = expert_names(checkpoint.index, spec, layer, range(spec.experts))
        for projection, weights in zip(names, whole(checkpoint, layer), strict=True):
            read |= dict(zip(projection.modules, weights, strict=True))

    expected = load_file(quantizers.folder() / f"{name}.safetensors")
    assert read.keys() == expected.keys()
    for module, weight in expected.items():
        assert torch.equal(read[module].to(weight.dtype), weight), module


@pytest.mark.parametrize("rule", ScaleRule)
def test_each_scale_rule_gives_torchaos_bytes(rule):
    expected = load_file(quantizers.folder() / "torchao.safetensors")
    for name, groups in load_file(quantizers.folder() / "groups.safetensors").items():
        matrix = quantize(groups, Format.MXFP8, rule)
        assert torch.equal(matrix.scales, expected[f"{name}.{rule}.scales"]), name
        assert torch.equal(matrix.values.view(torch.uint8), expected[f"{name}.{rule}.values"]), name
