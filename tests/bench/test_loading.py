import json

import pytest
from safetensors.torch import load_file
from typer.testing import CliRunner

from moeserve.bench.checkpoints import write_checkpoint
from moeserve.bench.shapes import Shape
from moeserve.cli.main import app
from moeserve.spec.scheme import Format


@pytest.mark.parametrize("sparse", [False, True])
def test_the_safetensors_library_reads_a_random_checkpoint(tmp_path, sparse):
    write_checkpoint(tmp_path, Shape(2, 1, 128, 256), 1, Format.FP8_BLOCK, sparse)
    tensors = load_file(tmp_path / "layer-0.safetensors")
    assert tensors["model.layers.0.mlp.experts.1.down_proj.weight"].shape == (128, 256)
    assert [bool(tensor.float().any()) for tensor in tensors.values()] == [not sparse] * 12


@pytest.mark.slow
def test_the_loading_benchmark_times_each_stage():
    options = "--shape 4,2,128,256 --layers 3 --format mxfp8 --shards 2 --tp 2 --repeats 1 --json"
    done = CliRunner().invoke(app, ["bench", "loading", *options.split()], catch_exceptions=False)
    result = json.loads(done.stdout)
    assert (result["format"], result["tensors"]) == ("mxfp8", 3 * 4 * 6)
    assert result["bytes"] > 3 * 4 * 3 * 128 * 256
    assert result["read_seconds"] > 0 and result["load_seconds"] > 0


@pytest.mark.slow
def test_a_start_is_timed_with_an_empty_and_a_full_kernel_cache():
    options = "--start --shape 4,2,128,256 --shards 1 --json"
    done = CliRunner().invoke(app, ["bench", "loading", *options.split()], catch_exceptions=False)
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert [row["kernel_cache"] for row in rows] == ["empty", "full"]
    assert all(0 < row["began_at"]["shards"] < row["ready_seconds"] for row in rows)
