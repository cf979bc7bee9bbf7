import json
import os
import subprocess

import pytest
from typer.testing import CliRunner

from moeserve import InvalidRequest
from moeserve.cli.main import app
from tests.frontends.engines import CPU_ENVIRONMENT, CPU_OPTIONS, VENV


@pytest.mark.slow
def test_the_vllm_benchmark_times_both_engines_on_each_batch():
    options = "--shape 4,2,256,128 --layers 2 --format bf16 --vocabulary 64 --batches 1,3"
    options += " --steps 2 --prefill 40 --json --engine"
    command = [VENV / "bin/moeserve", "bench", "vllm", *options.split(), json.dumps(CPU_OPTIONS)]
    output = subprocess.check_output(command, env=os.environ | CPU_ENVIRONMENT)
    weights, *rows = map(json.loads, output.splitlines())
    assert weights["case"] == "weights"
    cases = [(row["case"], row["tokens"]) for row in rows]
    assert cases == [("decode", 1), ("decode", 3), ("prefill", 40)]
    added = (rows[2]["pool_ms"] - rows[2]["stock_ms"]) * 1000 / 2
    assert rows[2]["added_us"] == pytest.approx(added, abs=rows[2]["pool_ms"] + rows[2]["stock_ms"])


@pytest.mark.parametrize("text", ["{'mode': 0}", "[]"])
def test_engine_options_must_be_a_json_object(text):
    with pytest.raises(InvalidRequest, match=r"--engine .*JSON"):
        CliRunner().invoke(app, ["bench", "vllm", "--engine", text], catch_exceptions=False)
