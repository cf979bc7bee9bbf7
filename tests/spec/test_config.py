import copy
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moeserve import CheckpointError
from moeserve.spec.config import describe
from moeserve.spec.model import Activation
from moeserve.spec.patterns import Patterns
from tests.synthetic import compressed_tensors

BASE = {
    "model_type": "qwen3_moe",
    "hidden_size": 256,
    "intermediate_size": 512,
    "moe_intermediate_size": 128,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 6,
}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
AUTO_ROUND = {
    "quant_method": "auto-round",
    "data_type": "mx_fp",
    "bits": 4,
    "group_size": 32,
    "act_bits": 4,
    "block_name_to_quantize": "model.layers",
}


def formats(declared, **keys):
    spec = describe(BASE | keys | {"quantization_config": declared})
    return [scheme.format for scheme in spec.layers.values()]


def with_group(part, **changes):
    declared = compressed_tensors("fp8-channel")
    declared["config_groups"]["group_0"][part] |= changes
    return declared


@pytest.mark.parametrize(
    ("keys", "layers"),
    [
        ({"decoder_sparse_step": 2, "mlp_only_layers": [3]}, [1, 5]),
        ({"first_k_dense_replace": 1, "moe_layer_freq": 2}, [2, 4]),
        ({"model_type": "deepseek_v3"}, [3, 4, 5]),
        ({"model_type": "deepseek_v3", "first_k_dense_replace": 0}, [0, 1, 2, 3, 4, 5]),
        ({"moe_layer_freq": [0, 0, 1, 0, 1, 1, 1]}, [2, 4, 5]),
        ({"interleave_moe_layer_step": 3}, [2, 5]),
        ({"interleave_moe_layer_step": 3, "moe_layers": [0, 4]}, [0, 4]),
        ({"mlp_layer_types": ["dense"] * 5 + ["sparse"]}, [5]),
    ],
)
def test_each_way_of_saying_which_layers_have_experts(keys, layers):
    assert list(describe(BASE | keys).layers) == layers


@pytest.mark.parametrize(
    ("keys", "activation"),
    [
        ({"swiglu_limit": 10}, Activation(limit=10.0)),
        ({"swiglu_limit": 0}, Activation()),
        ({"swiglu_limit": math.inf}, Activation()),
        ({"hidden_act": "swigluoai", "swiglu_alpha": 1.5}, Activation(7.0, 1.5, 1.0)),
        ({"model_type": "gpt_oss", "hidden_act": "silu"}, Activation(7.0, 1.702, 1.0)),
    ],
)
def test_settings_that_change_the_arithmetic_are_applied(keys, activation):
    assert describe(BASE | keys).activation == activation


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"hidden_act": "gelu_pytorch_tanh"}, "hidden_act 'gelu_pytorch_tanh' is not served"),
        ({"routed_expert_hidden_size": 64}, "routed_expert_hidden_size"),
        ({"swiglu_clamp": 3}, "swiglu_clamp"),
        ({"expert_dtype": "fp4"}, "expert_dtype 'fp4'"),
        ({"model_type": "jamba"}, "'jamba' is not served; these are: deepseek_v2"),
        ({"model_type": None}, "no model_type"),
        ({"num_experts": 0, "num_experts_per_tok": 0}, "dense model"),
        ({"mlp_only_layers": [0, 1, 2, 3, 4, 5]}, "all 6 layers are dense"),
        ({"moe_layer_freq": [1, 1]}, "kinds of 2 of its 6 layers"),
        ({"num_experts": "8"}, 'num_experts is "8"; it must be a whole number'),
        ({"num_local_experts": 4}, "contradicts itself"),
        ({"num_experts_per_tok": 9}, "at most the 8 experts"),
        ({"hidden_size": None}, "no hidden_size"),
        ({"hidden_size": -1}, "at least 1"),
        ({"hidden_size": 1e300}, "at most"),
        ({"num_experts": 1 << 15}, "at most 32767"),
        ({"num_hidden_layers": 10**9}, "at most 4096"),
        ({"swiglu_limit": math.nan}, "swiglu_limit is NaN"),
        ({"swiglu_alpha": math.inf}, "swiglu_alpha is Infinity"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(keys, message):
    with pytest.raises(CheckpointError, match=message):
        describe(BASE | keys)


def test_a_dense_model_is_called_dense():
    with pytest.raises(CheckpointError, match="'llama' is a dense model"):
        describe({"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 2})


def test_whole_numbers_written_as_floats_are_read():
    assert describe(BASE | {"num_experts": 8.0}) == describe(BASE)
    assert formats(FP8 | {"weight_block_size": [128.0, 128.0]}) == formats(FP8)


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"quant_method": "awq"}, "quant_method 'awq'"),
        ({"quant_method": "gptq", "bits": 4}, "quant_method 'gptq'"),
        ({"load_in_4bit": True}, "quant_method None"),
        (FP8 | {"fmt": "e5m2"}, "fmt 'e5m2'"),
        (FP8 | {"store_dtype": "mxfp4"}, "store_dtype 'mxfp4'"),
        (FP8 | {"scale_fmt": "ue5m3"}, "scale_fmt 'ue5m3'"),
        (FP8 | {"weight_block_size": [64, 64]}, r"weight_block_size \[64, 64\]"),
        (FP8 | {"ignored_layers": ["re:("]}, r"pattern 're:\('"),
        (FP8 | {"ignored_layers": ["down_proj"]}, "down_proj is bf16"),
        ({"quant_method": "modelopt", "quant_algo": "nvfp4"}, "ModelOpt NVFP4"),
        ({"quant_method": "modelopt"}, "quant_algo"),
        (with_group("weights", type="int"), "int8 weights"),
        (with_group("weights", symmetric=False), "asymmetric float8 weights"),
        (with_group("input_activations", type="int"), "int8 activations"),
        (
            with_group("weights", num_bits=4, strategy="tensor_group", group_size=16)
            | {"format": "nvfp4-pack-quantized"},
            "nvfp4-pack-quantized",
        ),
        (with_group("weights", num_bits=6, strategy="group", group_size=32), "6-bit"),
        (with_group("weights") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (
            with_group("weights")
            | {"transform_config": {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}},
            "R4 at location 'input'",
        ),
        (AUTO_ROUND | {"data_type": "int", "group_size": 128}, "data_type 'int'"),
        (AUTO_ROUND | {"data_type": "nv_fp", "group_size": 16}, "data_type 'nv_fp'"),
        (AUTO_ROUND | {"data_type": "mx_fp8e5m2", "bits": 8}, "mx_fp8e5m2"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config"),
    ],
)
def test_a_format_that_is_not_served_is_refused_by_name(declared, message):
    with pytest.raises(CheckpointError, match=message):
        formats(declared)


def test_auto_rounds_overrides_mix_widths():
    overrides = {
        "model.layers.0.mlp.gate": {"bits": 16},
        r".*layers\.1\.mlp\.experts.*": {"bits": 8},
        "model.layers.2.mlp.experts": {"bits": 16},
    }
    found = formats(AUTO_ROUND | {"extra_config": overrides}, num_hidden_layers=4)
    assert found == ["mxfp4", "mxfp8", "bf16", "mxfp4"]


def test_modelopts_mixed_precision_gives_each_layer_its_own():
    layers = {
        "model.layers.0.mlp.experts": {"quant_algo": "FP8_BLOCK_SCALES"},
        "model.layers.0.self_attn.q_proj": {"quant_algo": "NVFP4"},
        "model.layers.2.mlp.experts": {"quant_algo": "MXFP8"},
    }
    declared = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    assert formats(declared, num_hidden_layers=3) == ["fp8-block", "bf16", "mxfp8"]


def test_among_targets_a_name_beats_a_pattern_which_beats_a_class():
    targets = {
        "fp8-channel": "Linear",
        "mxfp4": r"re:.*layers\.[12]\.",
        "mxfp8": "model.layers.2.mlp.experts",
    }
    groups = {
        format: compressed_tensors(format)["config_groups"]["group_0"] | {"targets": [target]}
        for format, target in targets.items()
    }
    declared = compressed_tensors("mxfp8", config_groups=groups, ignore=["model.layers.3"])
    assert formats(declared, num_hidden_layers=4) == ["fp8-channel", "mxfp4", "mxfp8", "bf16"]


@pytest.mark.parametrize(
    ("ignored", "expected"),
    [
        ([r"re:.*experts\.\d+\.w\d"], "bf16"),
        ([r"re:.*experts\.\d+\.(gate|up|down)_proj"], "bf16"),
        (["re:.*gate"], "fp8-block"),
        (["*mlp*"], "fp8-block"),
    ],
)
def test_an_ignore_list_is_read_in_the_spelling_that_it_was_written_for(ignored, expected):
    assert set(formats(FP8 | {"ignore": ignored}, model_type="mixtral")) == {expected}


@given(st.integers(0, 120), st.integers(0, 120), st.sampled_from(["model.", ""]))
def test_a_plain_entry_matches_whole_parts_only(listed, layer, prefix):
    patterns = Patterns([f"{prefix}layers.{listed}", "mlp.gate", "gate", "mtp.layers.0"])
    for asked in (layer, listed, listed * 10 + 1):
        found = patterns.find(f"model.language_model.layers.{asked}.mlp.experts.0.gate_proj")
        assert bool(found) is (asked == listed)


JUNK = st.sampled_from(
    [None, True, -1, 0, 2.5, 10**400, math.nan, "", "x", "re:[", [], [None], ["x"], [[1]], {"x": 1}]
)


def places(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from places(value)


@pytest.mark.parametrize(
    "declared",
    [
        FP8 | {"fmt": "e4m3", "ignored_layers": ["lm_head"]},
        compressed_tensors("fp8-block", sparsity_config={}, transform_config={}),
        AUTO_ROUND | {"extra_config": {"experts": {"bits": 8}}},
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"experts": {"quant_algo": "FP8"}}},
    ],
)
@settings(max_examples=150)
@given(data=st.data())
def test_any_wrong_value_gives_a_spec_or_a_checkpoint_error(declared, data):
    optional = {"swiglu_limit": 7, "hidden_act": "silu", "moe_layer_freq": 1, "text_config": {}}
    config = copy.deepcopy(BASE | optional | {"quantization_config": declared})
    node, key = data.draw(st.sampled_from(list(places(config))))
    node[key] = data.draw(JUNK)
    try:
        spec = describe(config)
    except CheckpointError:
        return
    assert spec.layers and 1 <= spec.top_k <= spec.experts
    assert {type(n) for n in (spec.experts, spec.hidden, spec.intermediate)} == {int}
