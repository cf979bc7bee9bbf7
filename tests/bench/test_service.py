import json

import pytest
from typer.testing import CliRunner

from moeserve.bench.service.pool import EchoShard, ProcessPool, even_placement
from moeserve.checkpoint.source import Checkpoint
from moeserve.cli.main import app
from tests import pools

model = pools.model
SMALL = ["--tokens", "1,600", "--frontends", "2", "--seconds", "0.02", "--json"]


def rows_of(*arguments):
    result = CliRunner().invoke(
        app, ["bench", "service", *SMALL, *arguments], catch_exceptions=False
    )
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_shards_that_time_the_wire_load_no_weights(model):
    source = Checkpoint.open(model.folder)
    with ProcessPool(source, even_placement(source.spec, 1), kind=EchoShard) as started:
        assert started.stats()["weight_bytes"] == 0


@pytest.mark.slow
def test_every_case_runs_against_its_own_service(tmp_path):
    few = ["--wire-shards", "2", "--fanout-shards", "2", "--plot", str(tmp_path / "plot.svg")]
    rows = rows_of("--shape", "8,2,128,128", *few)
    assert {row["case"] for row in rows} == {"latency", "pooling", "prefill", "fanout", "wire"}
    assert all(row.get("us", row.get("alone_us")) > 0 for row in rows)
    assert "shared memory" in (tmp_path / "plot.svg").read_text()


@pytest.mark.slow
def test_a_running_service_is_measured_without_kernel_times(model):
    with pools.pool(model.folder, 2) as started:
        rows = rows_of("--connect", started.address, "--cases", "latency")
        assert started.shards[0].stats()["requests"] > 0
    assert [row["transport"] for row in rows] == ["tcp", "shared", "grpc"] * 2
    assert not any("kernels_us" in row for row in rows)
