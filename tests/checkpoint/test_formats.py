"""Each way of storing experts gives back the weights that it stands for."""

import json

import pytest
import torch

from moeserve import CheckpointError, Client, InvalidRequest
from moeserve.checkpoint.source import Checkpoint
from moeserve.kernels.reference import relative_error
from tests import synthetic
from tests.checkpoint.checks import assert_reads_exactly, assert_serves_accurately, served
from tests.pools import pool
from tests.synthetic import PROJECTIONS, compressed_tensors

EXPERTS = "model.layers.0.mlp.experts"
QUANTIZED = [format for format in synthetic.DECLARATIONS if format != "bf16"]


def rename(model, old, new):
    model.tensors = {name.replace(old, new): tensor for name, tensor in model.tensors.items()}
    return model


def convert_scales(model, change):
    for name in [name for name in model.tensors if "scale" in name]:
        model.tensors[name] = change(model.tensors[name])
    return model


def stack(model, suffixes, transposed=False):
    """Fuse gate with up, and stack the experts. `suffixes` maps each old suffix to its new one."""
    stacked = {}
    for layer in model.weights:
        base = f"model.layers.{layer}.mlp.experts"
        for old, new in suffixes.items():
            gate, up, down = (
                torch.stack([model.tensors[f"{base}.{e}.{name}{old}"] for e in range(8)])
                for name in PROJECTIONS
            )
            both = torch.cat([gate, up], 1) if gate.dim() > 1 else torch.stack([gate, up], 1)
            for name, tensor in (("gate_up_proj", both), ("down_proj", down)):
                flip = transposed and tensor.dim() == 3
                stacked[f"{base}.{name}{new}"] = tensor.mT if flip else tensor
    model.tensors = stacked
    return model


@pytest.mark.parametrize("format", synthetic.DECLARATIONS)
@pytest.mark.parametrize(("hidden", "intermediate"), [(256, 256), (160, 352)])
def test_each_format_is_read_exactly_and_served_accurately(tmp_path, format, hidden, intermediate):
    model = synthetic.write(tmp_path, format, files=3, hidden=hidden, intermediate=intermediate)
    assert_reads_exactly(model, tp=1)
    assert_reads_exactly(model, tp=2)
    assert_serves_accurately(model)


def test_a_read_returns_the_experts_in_the_order_asked(tmp_path):
    model = synthetic.write(tmp_path, files=4)
    weights = Checkpoint.open(tmp_path).read(1, [6, 0, 3], range(128, 256))
    assert torch.equal(weights.down.dequantize(), model.weights[1][2][[6, 0, 3], :, 128:])


@pytest.mark.parametrize("format", ["fp8-block", "mxfp4"])  # the second is converted in steps
def test_large_reads_across_files_are_exact(tmp_path, format):
    model = synthetic.write(
        tmp_path, format, layers=1, experts=3, hidden=1024, intermediate=1280, files=2
    )
    assert_reads_exactly(model)


def test_block_weights_give_identical_output_however_they_are_saved(tmp_path):
    def as_compressed_tensors():
        model = synthetic.build(quantization_config=compressed_tensors("fp8-block", "group"))
        return rename(model, "weight_scale_inv", "weight_scale")

    inverse = {".weight": "", ".weight_scale_inv": "_scale_inv"}
    copies = [
        synthetic.build(),
        as_compressed_tensors(),
        stack(synthetic.build(), inverse),
        stack(as_compressed_tensors(), {".weight": ".weight", ".weight_scale": ".weight_scale"}),
        stack(synthetic.build(), inverse, transposed=True),
    ]
    assert copies[2].tensors[f"{EXPERTS}.gate_up_proj"].shape == (8, 512, 256)
    batch = copies[0].batch()
    first, *others = (
        served(Checkpoint.open(model.save(tmp_path / str(number)).folder), batch)
        for number, model in enumerate(copies)
    )
    for layer, y in first.items():
        assert relative_error(y, copies[0].reference(layer, *batch)) <= 0.06
        assert all(torch.equal(y, other[layer]) for other in others)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("hidden", "intermediate"), [(256, 256), (512, 256), (128, 384)])
@pytest.mark.parametrize("format", ["bf16", "fp8-block", "fp8-channel", "fp8-tensor", "mxfp8"])
def test_stacked_experts_are_read_in_either_orientation_even_when_square(
    tmp_path, format, hidden, intermediate, transposed
):
    model = synthetic.build(format, layers=1, hidden=hidden, intermediate=intermediate)
    scales = synthetic.DECLARATIONS[format][2]
    suffixes = {".weight": ""} | ({f".{scales}": "_scale"} if scales else {})
    assert_reads_exactly(stack(model, suffixes, transposed).save(tmp_path))


def test_stacked_blocks_that_span_gate_and_up_are_refused(tmp_path):
    model = synthetic.build(intermediate=192)
    stack(model, {".weight": "", ".weight_scale_inv": "_scale_inv"}).save(tmp_path)
    with pytest.raises(
        CheckpointError, match=r"gate_up_proj_scale_inv.* has scale blocks that span"
    ):
        Checkpoint.open(tmp_path).read(0, [0])


@pytest.mark.parametrize("stacked", [False, True])
def test_per_tensor_gate_and_up_keep_their_own_scales(tmp_path, stacked):
    model = synthetic.build("fp8-tensor", gains=(100, 100, 1))
    for index, (name, scale) in enumerate([("gate_proj", 0.01), ("up_proj", 0.04)]):
        module = f"{EXPERTS}.3.{name}"
        model.tensors[f"{module}.weight_scale"] = torch.tensor(scale)
        model.weights[0][index][3] = model.tensors[f"{module}.weight"].float() * scale
    if stacked:
        stack(model, {".weight": "", ".weight_scale": "_scale"})
    assert_reads_exactly(model.save(tmp_path))
    assert_serves_accurately(model)


@pytest.mark.parametrize("activations", ["token", "tensor", "static-tensor", "group", None])
@pytest.mark.parametrize("format", QUANTIZED)
def test_every_pairing_of_weight_and_activation_scaling_is_served(tmp_path, format, activations):
    declared = compressed_tensors(format, activations)
    model = synthetic.build(format, layers=1, quantization_config=declared)
    rename(model, "weight_scale_inv", "weight_scale").save(tmp_path)
    scheme = Checkpoint.open(tmp_path).spec.layers[0]
    assert scheme.fp8_activations is (activations is not None)
    assert scheme.static_activations is (activations == "static-tensor")
    assert_serves_accurately(model)


def test_static_activation_scales_are_replaced_not_used(tmp_path):
    declared = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    model = synthetic.build("fp8-tensor", quantization_config=declared)
    for name in [name for name in model.tensors if name.endswith(".weight")]:
        model.tensors[name.replace(".weight", ".input_scale")] = torch.tensor(1e-9)
    assert_serves_accurately(model.save(tmp_path))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu])
def test_declared_ue8m0_scales_are_honoured_in_any_dtype(tmp_path, dtype):
    model = convert_scales(synthetic.build(power_of_two=True), lambda scales: scales.to(dtype))
    model.config["quantization_config"]["scale_fmt"] = "ue8m0"
    assert_reads_exactly(model.save(tmp_path))
    assert Checkpoint.open(tmp_path).spec.layers[0].ue8m0


@pytest.mark.parametrize("scale_fmt", [None, "ue8m0"])
def test_scales_that_are_not_powers_of_two_are_never_rounded(tmp_path, scale_fmt):
    model = synthetic.build()
    model.config["quantization_config"]["scale_fmt"] = scale_fmt
    odd = torch.tensor([[0.003, 0.011], [0.011, 0.003]])
    model.tensors[f"{EXPERTS}.2.up_proj.weight_scale_inv"] = odd
    values = model.tensors[f"{EXPERTS}.2.up_proj.weight"].float()
    model.weights[0][1][2] = values * torch.kron(odd, torch.ones(128, 128))
    assert_reads_exactly(model.save(tmp_path))
    assert_serves_accurately(model)


@pytest.mark.parametrize("separate_file", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "format", "change"),
    [
        ("fp8", "fp8-tensor", lambda scales: scales),
        ("FP8_PER_CHANNEL_PER_TOKEN", "fp8-channel", torch.flatten),
        ("FP8_PB_WO", "fp8-block", lambda scales: scales[:, None, :, None]),
        ("MXFP8", "mxfp8", lambda scales: scales.view(torch.float8_e8m0fnu)),
    ],
)
def test_modelopt_is_read_from_either_of_its_files(
    tmp_path, algorithm, format, change, separate_file
):
    model = convert_scales(synthetic.build(format, bf16_layers=[1]), change)
    declared = {"quant_algo": algorithm, "exclude_modules": ["lm_head", "model.layers.1.*"]}
    model.config["quantization_config"] = declared | {"quant_method": "modelopt"}
    if separate_file:
        del model.config["quantization_config"]
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": declared}))
    assert_reads_exactly(rename(model, "weight_scale_inv", "weight_scale").save(tmp_path))


@pytest.mark.parametrize(
    "ignored",
    [
        ["model.layers.1", "mlp.gate"],
        ["layers.1", "gate"],
        [r"re:model\.layers\.1\..*", r"re:.*mlp\.gate$"],
        [r"re:layers\.1\.", r"re:.*\.gate$"],
        ["model.layers.1.*", "*.mlp.gate"],
    ],
)
def test_an_ignore_list_keeps_only_the_layer_that_it_names_in_16_bits(tmp_path, ignored):
    model = synthetic.build(layers=12, experts=4, bf16_layers=[1], hidden=128)
    model.config["quantization_config"]["modules_to_not_convert"] = ignored
    layers = Checkpoint.open(model.save(tmp_path).folder).spec.layers
    assert [layer for layer, scheme in layers.items() if scheme.format == "bf16"] == [1]
    assert_serves_accurately(model)


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model.", ""])
def test_the_decoder_is_found_under_a_multimodal_prefix(tmp_path, prefix):
    model = synthetic.build(bf16_layers=[1])
    model.tensors = {prefix + n.removeprefix("model."): t for n, t in model.tensors.items()}
    declared = model.config.pop("quantization_config")
    model.config = {"model_type": "wrapper", "text_config": model.config}
    model.config["quantization_config"] = declared
    assert_reads_exactly(model.save(tmp_path))


@pytest.mark.parametrize("extra", ["model.layers.2.", "mtp.layers.0."])
def test_a_prediction_layer_is_skipped_and_replaces_nothing(tmp_path, extra):
    model = synthetic.build()
    prediction = rename(synthetic.build("bf16", layers=1, seed=1), "model.layers.0.", extra)
    model.tensors = prediction.tensors | model.tensors
    assert_reads_exactly(model.save(tmp_path))
    with (
        pool(tmp_path) as service,
        Client(service.address) as client,
        pytest.raises(InvalidRequest, match="layer 2"),
    ):
        client.forward(2, *model.batch())


def test_a_swiglu_limit_in_the_config_reaches_the_shards(tmp_path):
    declared = compressed_tensors("fp8-channel", None)
    options = {"gains": (15, 15, 1), "quantization_config": declared}
    model = synthetic.write(tmp_path, "fp8-channel", swiglu_limit=10, **options)
    assert_serves_accurately(model)
    batch, unclamped = model.batch(), synthetic.build("fp8-channel", **options)
    assert relative_error(unclamped.reference(0, *batch), model.reference(0, *batch)) > 0.5
