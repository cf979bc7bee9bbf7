"""The whole path with CUDA graphs. The CPU twins of most of these are in tests/test_client.py."""

import math
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import torch

from moeserve import Client, QuantLinear, Unavailable
from moeserve.bench.service.pool import ProcessPool
from moeserve.bench.shapes import random_matrix
from moeserve.checkpoint.source import Checkpoint
from moeserve.kernels.reference import relative_error
from moeserve.spec.scheme import Layout
from tests import pools
from tests.pools import assert_right, eventually, pool, round_robin, traffic

pytestmark = pytest.mark.gpu
model = pools.model


@pytest.fixture(scope="module")
def served(model):
    with pool(model.folder, shards=2, device="cuda") as started:
        yield started


@pytest.fixture(scope="module", params=[True, False], ids=["shared", "tcp"])
def client(served, request):
    with Client(served.address, route="direct", shared_memory=request.param) as connected:
        yield connected


def test_no_token_count_compiles_after_ready(model, served, client):
    hidden, ids, weights = model.batch(4096)
    expected = model.reference(1, hidden, ids, weights)
    for tokens in [1, *random.Random(0).sample(range(2, 4097), 199)]:
        y = client.forward(1, hidden[:tokens], ids[:tokens], weights[:tokens])
        assert relative_error(y, expected[:tokens]) < 0.06
    assert [shard.stats()["compiles_after_ready"] for shard in served.shards.values()] == [0, 0]


def test_a_late_compile_works_and_is_counted(model):
    with pool(model.folder, shards=1, device="cuda") as late:
        matrix = random_matrix(Layout.ROW, 1, 384, 896, "cpu")[0]
        assert QuantLinear(matrix)(torch.randn(3, 896, device="cuda")).isfinite().all()
        assert [shard.stats()["compiles_after_ready"] for shard in late.shards.values()] == [2]


def test_a_small_graph_replays_unchanged_after_large_batches_and_other_allocations(model, client):
    small = model.batch(8)
    first = client.forward(0, *small)
    client.forward(0, *model.batch(4096))
    torch.cuda.empty_cache()
    others = [torch.full((1 << power,), 7.0, device="cuda") for power in range(8, 24)]
    assert torch.equal(client.forward(0, *small), first)
    assert all((other == 7).all() for other in others)


def test_merged_callers_get_their_own_rows_beside_a_nan(model, client):
    def call(seed):
        hidden, ids, weights = model.batch(1 + seed % 40, seed)
        if seed % 5 == 0:
            hidden[:] = torch.nan
            return client.forward(0, hidden, ids, weights).isnan().all()
        y = client.forward(0, hidden, ids, weights)
        return relative_error(y, model.reference(0, hidden, ids, weights)) < 0.08

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(call, range(200)))


def test_a_prefill_beside_decoding_is_right_in_halves(model, served, client):
    shard = served.shards[0]
    scheduler = shard._server.scheduler
    scheduler._bulk_pass, scheduler._crowded_at = 1e6, math.inf

    def halved():
        stats = shard.stats()
        return stats["passes"] - stats["requests"]

    before = halved()
    with Client(served.address) as decoder, traffic(model, decoder, threads=1):
        assert_right(model, client, tokens=512)
    assert halved() > before


@pytest.mark.parametrize("route", ["direct", "router"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_frontend_on_the_gpu_gets_the_host_frontends_result(model, served, route, dtype):
    with Client(served.address, route=route) as client:
        for tokens in (1, 64, 1500):
            batch = model.batch(tokens, dtype=dtype)
            batch[1][1::7] = -1
            on_gpu = [tensor.cuda() for tensor in batch]
            for y in (client.forward(1, *on_gpu), client.submit(1, *on_gpu).result()):
                assert y.is_cuda and y.dtype == dtype
                assert relative_error(y.cpu(), client.forward(1, *batch)) < 0.01


def test_an_expert_moves_without_a_capture(model, served, client):
    batch = model.batch(64)
    before, graphs = client.forward(0, *batch), len(served.shards[1]._executor._captured)
    served.shards[1].add({0: [0]})
    served.assign(1, served.shards[1].experts())
    served.shards[0].drop({0: [0]})
    served.assign(0, served.shards[0].experts())
    assert relative_error(client.forward(0, *batch), before) < 0.025
    assert len(served.shards[1]._executor._captured) == graphs


def spoil_the_cuda_context():
    with suppress(RuntimeError):
        torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")].cpu()


def test_a_cuda_error_ends_the_shards_process_instead_of_answering(model):
    source = Checkpoint.open(model.folder)
    with (
        ProcessPool(source, round_robin(source.spec, 1), "cuda") as started,
        Client(started.address) as client,
    ):
        assert_right(model, client)
        started.shards[0].run(spoil_the_cuda_context)
        with pytest.raises(Unavailable, match="shard 0"):
            client.forward(0, *model.batch(), timeout=5)
        eventually(lambda: not psutil.pid_exists(started.shards[0].pid))
