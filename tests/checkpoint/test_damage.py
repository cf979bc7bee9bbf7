"""A checkpoint that is incomplete, or that contradicts its config, is refused with the cause."""

import json
import os

import pytest
import torch

from moeserve import CheckpointError, InvalidRequest
from moeserve.checkpoint.source import Checkpoint
from tests import synthetic

MODULE = "model.layers.1.mlp.experts.5.up_proj"
INDEX = "model.safetensors.index.json"
SECOND = "model-00002-of-00003.safetensors"


def load(folder, **options):
    checkpoint = Checkpoint.open(folder, **options)
    for layer in checkpoint.spec.layers:
        checkpoint.read(layer, range(checkpoint.spec.experts))


def fingerprint(folder):
    return Checkpoint.open(folder).fingerprint


@pytest.mark.parametrize("step", [load, fingerprint])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (os.remove, "is missing"),
        (lambda path: os.truncate(path, path.stat().st_size // 2), "bytes where its header says"),
        (lambda path: os.truncate(path, 100), "header is missing or cut short"),
        (lambda path: os.truncate(path, 0), "header is missing or cut short"),
        (lambda path: path.write_bytes(b"\4\0\0\0\0\0\0\0[1]  "), "not a valid safetensors file"),
        (lambda path: path.write_text("<html>Sign in</html>"), "not a valid safetensors file"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, step, damage, message):
    synthetic.write(tmp_path, files=3)
    damage(tmp_path / SECOND)
    with pytest.raises(CheckpointError, match=f"{SECOND}.*{message}"):
        step(tmp_path)


def test_a_file_that_is_cut_after_its_header_was_read_is_named(tmp_path):
    checkpoint = Checkpoint.open(synthetic.write(tmp_path).folder)
    checkpoint.read(0, [0])
    os.truncate(tmp_path / "model.safetensors", 100_000)
    with pytest.raises(CheckpointError, match=r"model\.safetensors: it was cut short"):
        checkpoint.read(1, [7])


@pytest.mark.parametrize("files", [1, 3])
def test_a_model_saved_over_the_one_that_was_opened_is_not_read(tmp_path, files):
    checkpoint = Checkpoint.open(synthetic.write(tmp_path, files=files).folder)
    assert checkpoint.fingerprint
    synthetic.write(tmp_path, files=files, seed=1)
    for read in (
        lambda: checkpoint.read(1, [7]),
        lambda: checkpoint.read_tensor(f"{MODULE}.weight"),
    ):
        with pytest.raises(CheckpointError, match="safetensors has changed since"):
            read()


@pytest.mark.parametrize("step", [load, fingerprint])
@pytest.mark.parametrize("expert", [0, 5])
@pytest.mark.parametrize("suffix", ["weight", "weight_scale_inv"])
def test_a_missing_tensor_is_named(tmp_path, step, expert, suffix):
    model, name = synthetic.build(), f"model.layers.1.mlp.experts.{expert}.up_proj.{suffix}"
    del model.tensors[name]
    with pytest.raises(CheckpointError, match=name):
        step(model.save(tmp_path).folder)


@pytest.mark.parametrize(
    ("format", "name", "change", "message"),
    [
        ("fp8-block", "weight", torch.Tensor.bfloat16, "is BF16"),
        ("fp8-block", "weight", lambda t: t.float().to(torch.float8_e5m2), "is F8_E5M2"),
        ("fp8-block", "weight", lambda t: t[:128], r"\[128, 256\]"),
        ("fp8-block", "weight_scale_inv", lambda t: t.repeat(2, 2), r"\[4, 4\]"),
        ("fp8-block", "weight_scale_inv", lambda t: t * torch.nan, "NaN or infinity"),
        ("fp8-channel", "weight_scale", lambda t: t * torch.inf, "NaN or infinity"),
        ("mxfp8", "weight_scale_inv", lambda t: t | 255, "NaN or infinity"),
        ("bf16", "weight", lambda t: t.index_fill(0, torch.tensor([9]), torch.inf), "infinity"),
    ],
)
@pytest.mark.parametrize("experts", [[5], range(8)])
def test_a_tensor_of_the_wrong_kind_is_named(tmp_path, format, name, change, message, experts):
    model = synthetic.build(format)
    model.tensors[f"{MODULE}.{name}"] = change(model.tensors[f"{MODULE}.{name}"])
    with pytest.raises(CheckpointError, match=f"{MODULE}.{name} .*{message}"):
        Checkpoint.open(model.save(tmp_path).folder).read(1, experts)


@pytest.mark.parametrize("expert", [0, 5])
@pytest.mark.parametrize("suffix", ["bias", "pre_quant_scale", "weight_scale_2"])
def test_a_tensor_that_would_change_the_arithmetic_is_not_left_unread(tmp_path, suffix, expert):
    model, module = synthetic.build(), f"model.layers.1.mlp.experts.{expert}.up_proj"
    model.tensors[f"{module}.{suffix}"] = torch.ones(256)
    with pytest.raises(CheckpointError, match=module):
        load(model.save(tmp_path).folder)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"quantization_config": None}, "has the scale .* not quantized"),
        ({"quantization_config": {"quant_method": "mxfp8"}}, "is F32, but the config says mxfp8"),
        ({"quantization_config": {"quant_method": "fp8"}}, r"fp8-tensor need \[1, 1\]"),
        ({"num_experts": 4}, "experts.4.gate_proj, but its config says 4 experts"),
        ({"num_experts": 9}, "lacks the tensor .*experts.8.gate_proj.weight"),
        ({"num_hidden_layers": 3}, "no experts for layer 2"),
        ({"moe_intermediate_size": 128}, r"shape \[256, 256\].* need \[128, 256\]"),
    ],
)
def test_a_config_that_disagrees_with_the_tensors_is_refused(tmp_path, keys, message):
    with pytest.raises(CheckpointError, match=message):
        load(synthetic.write(tmp_path, **keys).folder)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("../model.safetensors", "outside the model's folder"),
        ("pytorch_model.bin", "only safetensors"),
        ("model-00001-of-00003.safetensors", f"lacks the tensor {MODULE}.weight, which"),
        (None, "needs a weight_map"),
    ],
)
def test_a_wrong_index_is_refused(tmp_path, file, message):
    synthetic.write(tmp_path, files=3)
    index = json.loads((tmp_path / INDEX).read_text())
    index["weight_map"][f"{MODULE}.weight"] = file
    (tmp_path / INDEX).write_text(json.dumps(index))
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path)


def test_a_folder_of_pickles_is_not_read(tmp_path):
    synthetic.write(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="only safetensors"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((2, [0]), "layer 2 has no experts; these do: 0-1"),
        ((0, [8]), "0 to 7"),
        ((0, [-1]), "0 to 7"),
        ((0, []), "0 to 7"),
        ((0, [0], range(64, 128)), "block edges"),
        ((0, [0], range(128, 384)), "block edges"),
    ],
)
def test_a_read_outside_the_model_is_refused(tmp_path, arguments, message):
    with pytest.raises(InvalidRequest, match=message):
        Checkpoint.open(synthetic.write(tmp_path).folder).read(*arguments)
