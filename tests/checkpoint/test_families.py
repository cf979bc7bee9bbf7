"""Each family's experts, read from its files, compute what transformers' own module does."""

import json

import pytest
import torch
import transformers

from moeserve.checkpoint.source import Checkpoint
from moeserve.kernels.reference import relative_error
from tests import miniatures
from tests.checkpoint.checks import served


def experts_of(model):
    """By layer."""
    return {
        int(name.split("layers.")[1].split(".")[0]): module
        for name, module in model.named_modules()
        if name.endswith(".experts")
    }


def call(module, spec, hidden, ids, weights):
    hidden = hidden.float()
    if not spec.weight_on_input:
        return module.float()(hidden, ids, weights)
    # Llama-4's module takes every token once for each expert, already weighted.
    dense = torch.zeros(len(ids), spec.experts).scatter_(1, ids, weights)
    inputs = (dense.T[:, :, None] * hidden).flatten(0, 1)
    return module.float()(inputs).unflatten(0, (spec.experts, -1)).sum(0)


@torch.no_grad()
def assert_matches(checkpoint, model, bound):
    spec = checkpoint.spec
    ids = torch.rand(24, spec.experts).topk(spec.top_k).indices
    # Large enough to reach the clamps of the families that have them.
    batch = (torch.randn(24, spec.hidden) * 8).bfloat16(), ids, torch.rand(ids.shape)
    outputs = served(checkpoint, batch, tp=2 if spec.intermediate > 128 else 1)
    modules = experts_of(model)
    assert outputs.keys() == modules.keys()
    for layer, module in modules.items():
        assert relative_error(outputs[layer], call(module, spec, *batch)) <= bound


@pytest.mark.parametrize("family", miniatures.FAMILIES)
def test_a_familys_experts_match_transformers(tmp_path, family):
    model = miniatures.build(family)
    model.save_pretrained(tmp_path)
    checkpoint = Checkpoint.open(tmp_path, quant="bf16")
    assert_matches(checkpoint, model, 0.01)
    kept = sum(checkpoint.read_tensor(name).numel() for name in checkpoint.other_tensors())
    moved = sum(p.numel() for module in experts_of(model).values() for p in module.parameters())
    assert kept + moved == sum(tensor.numel() for tensor in model.state_dict().values())


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "qwen3_5_moe_text", "minimax_m3_vl"])
def test_experts_saved_under_transformers_own_names_match_too(tmp_path, family):
    model = miniatures.build(family)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_matches(Checkpoint.open(tmp_path, quant="bf16"), model, 0.01)


RELATIVES = {
    "granitemoeshared": miniatures.FAMILIES["granitemoe"] | {"shared_intermediate_size": 64},
    "granitemoehybrid": miniatures.FAMILIES["granitemoe"] | {"layer_types": ["attention"] * 2},
    "qwen3_vl_moe": {
        "text_config": miniatures.FAMILIES["qwen3_moe"],
        "vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2},
    },
}


@pytest.mark.parametrize("family", RELATIVES)
def test_a_close_relative_of_a_family_matches_too(tmp_path, family):
    model = miniatures.build(family, **RELATIVES[family])
    model.save_pretrained(tmp_path)
    assert_matches(Checkpoint.open(tmp_path, quant="bf16"), model, 0.01)


def test_kimi_k2_is_read_like_deepseek_v3(tmp_path):
    model = miniatures.build("deepseek_v3")
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "kimi_k2"}))
    assert_matches(Checkpoint.open(tmp_path, quant="bf16"), model, 0.01)


@pytest.mark.parametrize("name", miniatures.QUANTIZED)
def test_a_quantized_miniature_matches_its_dequantized_twin(tmp_path, name):
    folder, twin = miniatures.write_quantized(tmp_path, name)
    checkpoint, plain = Checkpoint.open(folder), Checkpoint.open(twin)
    multimodal = "vision_config" in checkpoint.config
    auto = "AutoModelForImageTextToText" if multimodal else "AutoModelForCausalLM"
    model = getattr(transformers, auto).from_pretrained(twin, dtype=torch.float32)
    assert_matches(checkpoint, model, 0.01 if name == "gpt-oss-mxfp4" else 0.06)

    linears = [m for m in checkpoint.quantized_linears() if f"{m}.weight" in plain.index]
    assert bool(linears) is (name != "gpt-oss-mxfp4")
    for module in linears:
        matrix, scheme = checkpoint.read_linear(module)
        assert scheme.format == checkpoint.spec.format
        assert torch.equal(matrix.dequantize(), plain.read_tensor(f"{module}.weight"))
