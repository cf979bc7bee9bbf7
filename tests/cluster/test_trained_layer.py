"""A trained layer and recorded activations, from the client to the kernels and back."""

import os
from pathlib import Path

import pytest
from safetensors.torch import load_file

import moeserve
from moeserve.checkpoint.source import Checkpoint
from moeserve.kernels.reference import exact_experts, relative_error
from tests import recording
from tests.services import CONTRACT

DEVICES = [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    if folder := os.environ.get("MOESERVE_RECORDING"):
        return Path(folder)
    return recording.record(tmp_path_factory.mktemp("recording"))


@pytest.mark.parametrize("quant", ["fp8-block", "mxfp8"])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.usefixtures("ray_cluster")
def test_a_trained_layer_meets_the_contract_through_the_router_with_tp_2(recorded, device, quant):
    batch = load_file(recorded / "batch.safetensors")
    inputs = batch["hidden"], batch["ids"], batch["weights"]
    checkpoint = Checkpoint.open(recorded / "model", quant=quant)
    exact = exact_experts(checkpoint.spec, checkpoint.read(0, range(32)), *inputs)
    # transformers' own result, from unquantized weights, vouches for the reference.
    assert relative_error(exact, batch["output"]) < CONTRACT

    settings = {"quant": quant, "device": device, "shards": 2, "tp": 2, "port": 0}
    with (
        moeserve.serve(recorded / "model", **settings) as service,
        moeserve.Client(service.address, route="router") as client,
    ):
        shards = service.status()["shards"]
        assert client.spec.format == quant
        assert [shard["device"].partition(":")[0] for shard in shards] == [device] * 2
        assert sorted(shard["rows"] for shard in shards) == [[0, 256], [256, 512]]
        for rows in (slice(100, 101), slice(100, 108), slice(100, 228), slice(None)):
            answer = client.forward(0, *(tensor[rows] for tensor in inputs))
            error = relative_error(answer, exact[rows])
            print(f"{quant} on {shards[0]['device']}, {len(answer)} tokens: error {error:.4f}")
            assert error < CONTRACT
