import json

import pytest
from typer.testing import CliRunner

from moeserve.bench.everyday import commands, tenfold
from moeserve.cli.main import app
from tests import miniatures
from tests.frontends.logits import write_tokenizer
from tests.services import ray_cluster  # noqa: F401


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_the_everyday_benchmark_gives_a_row_for_each_case(tmp_path, monkeypatch):
    monkeypatch.setattr(tenfold, "SIZES", 2)
    monkeypatch.delitem(commands.MODELS, "large")
    model = write_tokenizer(miniatures.write(tmp_path, "qwen3_moe"))
    options = "--cases commands,model,clients --prefill 60 --rounds 1 --json --model"
    arguments = ["bench", "everyday", *options.split(), str(model)]
    done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    *rows, one, ten = map(json.loads, done.stdout.splitlines())
    assert [row["case"] for row in rows] == ["help", "inspect", "decode", "prefill"]
    assert rows[3]["ratio"] == pytest.approx(rows[3]["pool_ms"] / rows[3]["plain_ms"], rel=0.01)
    assert (one["clients"], ten["clients"]) == (1, 10)
    assert ten["step_ms_growth"] == pytest.approx(ten["step_ms"] / one["step_ms"], rel=0.01)
