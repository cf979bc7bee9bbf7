import json
import pickle

import pytest
import torch

from moeserve import CheckpointError, InvalidRequest
from moeserve.checkpoint.source import Checkpoint
from tests import synthetic
from tests.checkpoint.checks import assert_reads_exactly


def fingerprint(model, folder, files=1, **options):
    return Checkpoint.open(model.save(folder, files).folder, **options).fingerprint


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_saved_on_windows_reads_the_same(tmp_path, encoding):
    model = synthetic.build(_name_or_path="C:\\Users\\José\\modèle")
    expected = fingerprint(model, tmp_path / "my modèl [v2]", files=3)
    for path in model.folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent="\t", ensure_ascii=False)
        path.write_text(text + "\n\n", encoding, newline="\r\n")
    assert Checkpoint.open(model.folder).fingerprint == expected
    assert_reads_exactly(model)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b'{\n"a": 1,\n}', "not valid JSON: .*line"),
        (b'{"name": "Jos\xe9"}', "not valid JSON: .*utf-8"),
        (b"[]", "must hold a JSON object"),
        (b"[" * 100_000, "not valid JSON"),
    ],
    ids=["empty", "comma", "latin-1", "list", "deep"],
)
def test_a_broken_config_is_named(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(CheckpointError, match=f"config.json.* {message}"):
        Checkpoint.open(tmp_path)


def test_a_model_that_is_not_there_is_named(tmp_path):
    (tmp_path / "weights.gguf").touch()
    for model, message in [
        (tmp_path, "config.json is missing"),
        (tmp_path / "weights.gguf", "is a file; name the folder"),
        (str(tmp_path / "typo"), "neither a folder nor a Hugging Face name"),
        ("./typo", "neither a folder nor a Hugging Face name"),
        ("", "neither a folder nor a Hugging Face name"),
        ("x/" + "y" * 300 + "/z", "neither a folder nor a Hugging Face name"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            Checkpoint.open(model)


def test_a_revision_is_not_silently_ignored_for_a_folder(tmp_path):
    with pytest.raises(InvalidRequest, match="--revision"):
        Checkpoint.open(synthetic.write(tmp_path).folder, revision="v2")


def test_a_pickled_checkpoint_is_small_and_reads_from_another_directory(tmp_path, monkeypatch):
    model = synthetic.write(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    checkpoint = Checkpoint.open("model")
    checkpoint.read(0, [0])
    monkeypatch.chdir("/")
    assert len(sent := pickle.dumps(checkpoint)) < 2000
    assert torch.equal(pickle.loads(sent).read(0, [2]).up[0].dequantize(), model.weights[0][1][2])


def test_the_fingerprint_ignores_files_folders_quant_and_other_tensors(tmp_path):
    model = synthetic.build("bf16")
    expected = fingerprint(model, tmp_path / "a")
    model.tensors["model.layers.0.self_attn.q_proj.weight"] = torch.ones(4, 4)
    assert fingerprint(model, tmp_path / "b", files=5, quant="mxfp8") == expected


@pytest.mark.parametrize("suffix", ["weight", "weight_scale_inv"])
def test_the_fingerprint_follows_a_small_models_last_byte(tmp_path, suffix):
    model = synthetic.build()
    before = fingerprint(model, tmp_path)
    model.tensors[f"model.layers.1.mlp.experts.6.down_proj.{suffix}"].view(torch.uint8)[-1, -1] ^= 1
    assert fingerprint(model, tmp_path) != before


def test_the_fingerprint_follows_the_arithmetic(tmp_path):
    plain, clamped = synthetic.build(), synthetic.build(swiglu_limit=10)
    assert fingerprint(plain, tmp_path) != fingerprint(clamped, tmp_path)


def test_a_sampled_fingerprint_sees_a_change_to_any_one_layer(tmp_path):
    model = synthetic.build("bf16", layers=8, experts=64, hidden=8, intermediate=8)
    seen = {fingerprint(model, tmp_path)}
    for layer in range(8):
        for expert in range(64):
            model.tensors[f"model.layers.{layer}.mlp.experts.{expert}.up_proj.weight"].neg_()
        seen.add(fingerprint(model, tmp_path))
    assert len(seen) == 9


def test_a_shard_takes_the_fingerprint_of_its_own_copy_of_a_folder(tmp_path):
    checkpoint = Checkpoint.open(synthetic.write(tmp_path).folder)
    before = checkpoint.fingerprint
    synthetic.write(tmp_path, seed=1)
    assert pickle.loads(pickle.dumps(checkpoint)).fingerprint != before


def test_a_single_file_wins_over_an_index_left_by_an_earlier_save(tmp_path):
    synthetic.write(tmp_path, files=3)
    assert_reads_exactly(synthetic.write(tmp_path, seed=1))
