import json
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from moeserve import CheckpointError, InvalidRequest
from moeserve.checkpoint.source import Checkpoint
from moeserve.cli.main import app
from moeserve.spec.capacity import Device, fit
from moeserve.spec.placement import Placement, split_rows
from moeserve.spec.settings import Settings
from tests import synthetic

KEYS = "experts", "top_k", "hidden", "intermediate", "moe_layers", "format"
REAL = {
    "DeepSeek-V2-Lite": (64, 6, 2048, 1408, range(1, 27), "bf16"),
    "DeepSeek-V3": (256, 8, 7168, 2048, range(3, 61), "fp8-block"),
    "DeepSeek-V3.2": (256, 8, 7168, 2048, range(3, 61), "fp8-block"),
    "GLM-4.5-Air-FP8": (128, 8, 4096, 1408, range(1, 46), "fp8-channel"),
    "Laguna-XS.2-FP8": (256, 8, 2048, 512, range(1, 40), "fp8-block"),
    "Llama-4-Maverick-17B-128E-Instruct": (128, 1, 5120, 8192, range(1, 48, 2), "bf16"),
    "MiniMax-M2": (256, 8, 3072, 1536, range(62), "fp8-block"),
    "MiniMax-M3-MXFP8": (128, 4, 6144, 3072, range(3, 60), "mxfp8"),
    "Mixtral-8x7B-v0.1": (8, 2, 4096, 14336, range(32), "bf16"),
    "Qwen1.5-MoE-A2.7B": (60, 4, 2048, 1408, range(24), "bf16"),
    "Qwen3-30B-A3B-FP8": (128, 8, 2048, 768, range(48), "fp8-block"),
    "Qwen3-Next-80B-A3B-Instruct-FP8": (512, 10, 2048, 512, range(48), "fp8-block"),
    "gpt-oss-20b": (32, 4, 2880, 2880, range(24), "mxfp4"),
    "granite-3.1-1b-a400m-base": (32, 8, 1024, 512, range(24), "bf16"),
}
REFUSED = {
    "Qwen3.5-397B-A17B-NVFP4": "NVFP4",
    "Kimi-K3": "kimi_k3",
    "DeepSeek-V4-Flash": "deepseek_v4",
    "Mistral-Small-4-119B-2603": "mistral4",
}


def inspect(folder, *options):
    return (
        CliRunner().invoke(app, ["inspect", str(folder), *options], catch_exceptions=False).stdout
    )


def report(folder, *options):
    return json.loads(inspect(folder, "--json", *options))


@pytest.fixture
def real(test_data, tmp_path):
    def folder(name):
        return shutil.copyfile(
            test_data / "configs" / f"{name}.json", tmp_path / "config.json"
        ).parent

    return folder


@pytest.mark.parametrize("name", REAL)
def test_a_real_config_is_read(real, name):
    found = report(real(name))
    assert [found[key] for key in KEYS] == [list(v) if type(v) is range else v for v in REAL[name]]
    assert list(found["layers_by_format"]) == [found["format"]]
    assert found["format"] in inspect(real(name))


@pytest.mark.parametrize("name", REFUSED)
def test_a_real_config_that_is_not_served_is_refused_by_name(real, name):
    with pytest.raises(CheckpointError, match=f"{REFUSED[name]}.* is not served"):
        inspect(real(name))


def test_it_shows_the_memory_that_unpacking_mxfp4_takes(real):
    found = report(real("gpt-oss-20b"))
    assert found["stored_bytes"] == pytest.approx(24 * 32 * 3 * 2880**2 * 17 / 32, rel=0.01)
    assert found["expert_bytes"] == pytest.approx(24 * 32 * 3 * 2944**2 * 33 / 32, rel=0.01)
    assert "unpacked exactly to FP8, 19.2 GiB" in inspect(real("gpt-oss-20b"))


@pytest.mark.parametrize("format", synthetic.DECLARATIONS)
def test_stored_bytes_are_those_of_the_tensors(tmp_path, format):
    model = synthetic.write(tmp_path, format, hidden=160, intermediate=352, bf16_layers=[0])
    assert report(tmp_path)["stored_bytes"] == sum(t.nbytes for t in model.tensors.values())


@pytest.mark.parametrize(("copies", "gpu"), [(1, "h100"), (2, "h200"), (1, "24")])
def test_the_fewest_shards_shown_are_the_fewest_that_the_planner_accepts(tmp_path, copies, gpu):
    synthetic.write(tmp_path, layers=1, experts=2)
    config = json.loads((tmp_path / "config.json").read_text())
    sizes = {"num_hidden_layers": 20, "num_experts": 24, "moe_intermediate_size": 1408}
    (tmp_path / "config.json").write_text(json.dumps(config | sizes | {"hidden_size": 131072}))
    found, spec = (
        report(tmp_path, f"--copies={copies}", f"--gpu={gpu}"),
        Checkpoint.open(tmp_path).spec,
    )

    def plan(shards, tp):
        gpus = {
            n: Device("node", "id", "m", f"cuda:{n}", found["gpu_bytes"]) for n in range(shards)
        }
        settings = Settings("model", shards=shards, tp=tp, copies=copies)
        fit(spec, settings, Placement(split_rows(spec.intermediate, tp), ()), [], gpus)

    assert [each["tp"] for each in found["fits"]] == list(range(1, 12))
    for each in found["fits"]:
        plan(each["min_shards"], each["tp"])
        with pytest.raises(InvalidRequest):
            plan(each["min_shards"] - each["tp"], each["tp"])


def test_it_says_when_nothing_fits(tmp_path):
    assert "No number of shards" in inspect(synthetic.write(tmp_path).folder, "--gpu", "1")


@pytest.mark.parametrize("gpu", ["v100", "0", "nan", "-4"])
def test_an_unknown_gpu_is_refused(tmp_path, gpu):
    with pytest.raises(InvalidRequest, match="or a number of GiB"):
        inspect(tmp_path, "--gpu", gpu)


def test_it_reports_declared_scales_static_scales_and_mixed_layers(tmp_path):
    model = synthetic.build(layers=3, bf16_layers=[1])
    model.config["quantization_config"] |= {"scale_fmt": "ue8m0", "activation_scheme": "static"}
    text = inspect(model.save(tmp_path).folder)
    assert "fp8-block in layers 0, 2; bf16 in layers 1" in text
    assert "ue8m0" in text and "replace the checkpoint's static scales" in text


def test_check_looks_at_the_weight_files(tmp_path):
    synthetic.write(tmp_path, files=2)
    assert Checkpoint.open(tmp_path).fingerprint in inspect(tmp_path, "--check")
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    assert report(tmp_path)["experts"] == 8
    with pytest.raises(CheckpointError, match=r"00002-of-00002\.safetensors is missing"):
        inspect(tmp_path, "--check")


def test_a_folder_is_inspected_without_torch_or_the_hub_client(tmp_path):
    program = "from moeserve.cli.main import main; main()"
    folder = synthetic.write(tmp_path).folder
    command = [sys.executable, "-X", "importtime", "-c", program, "inspect", folder, "--check"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "moeserve.checkpoint.source" in imported
    assert not imported & {"torch", "huggingface_hub", "ray", "grpc"}
