"""What a frontend sees, on both routes."""

import logging
import math
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import pytest
import torch
from torch._subclasses import FakeTensorMode

import moeserve
from moeserve import Client, DeadlineExceeded, InvalidRequest, Unavailable
from moeserve.errors import WrongModel
from moeserve.kernels.reference import relative_error
from moeserve.router.batch import check
from moeserve.router.call import Call, Chunker
from tests import pools, synthetic
from tests.pools import Gate, assert_right, eventually, pool

model, route = pools.model, pools.route


@pytest.fixture(scope="module")
def served(model):
    with pool(model.folder, shards=4, tp=2) as started:
        yield started


@pytest.fixture
def client(served, route):
    with Client(served.address, route=route) as connected:
        assert connected.route == route
        yield connected


@pytest.fixture
def closed_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


@pytest.mark.parametrize("format", ["fp8-block", "mxfp8"])
def test_every_placement_and_both_routes_meet_the_accuracy_contract(tmp_path, format):
    wide = synthetic.write(tmp_path, format, intermediate=512, layers=1)
    batch, results = wide.batch(), []
    for shards, tp in [(1, 1), (2, 1), (2, 2), (3, 1), (3, 3), (4, 1), (4, 2), (4, 4)]:
        with (
            pool(wide.folder, shards, tp) as started,
            Client(started.address) as direct,
            Client(started.address, route="router") as routed,
        ):
            results.append(direct.forward(0, *batch))
            assert direct.route == "direct"
            assert torch.equal(routed.forward(0, *batch), results[-1])
    assert all(relative_error(y, wide.reference(0, *batch)) < 0.06 for y in results)
    assert all(relative_error(y, results[0]) < 0.025 for y in results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("tokens", [0, 1, 16])
def test_the_result_has_the_inputs_shape_and_dtype(model, client, dtype, tokens):
    hidden, ids, weights = model.batch(tokens, dtype=dtype)
    y = client.forward(1, hidden, ids.long(), weights)
    assert (y.shape, y.dtype) == ((tokens, 256), dtype)
    assert relative_error(y, model.reference(1, hidden, ids, weights)) < 0.06
    assert_right(model, client)


def test_views_gradients_and_16_bit_weights_give_the_same_result(model, client):
    hidden, ids, weights = model.batch()
    weights = weights.bfloat16()
    expected = client.forward(0, hidden, ids, weights.float())
    hidden, ids, weights = (tensor.T.contiguous().T for tensor in (hidden, ids, weights))
    y = client.forward(0, torch.nn.Parameter(hidden), ids, weights.requires_grad_())
    assert torch.equal(y, expected)


def test_one_row_of_a_wider_tensor_is_read_as_that_row(model, client):
    batch = model.batch(1)
    views = [
        torch.cat([tensor, tensor], 1).repeat(3, 1)[1:2, tensor.shape[1] :] for tensor in batch
    ]
    assert torch.equal(client.forward(0, *views), client.forward(0, *batch))


def test_an_interrupted_call_leaves_no_answer_behind_for_the_next(model, served, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    with Client(served.address) as client:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("moeserve.router.lane.Lane._collect", interrupt)
            client.forward(1, *model.batch())
        assert_right(model, client, layer=0)


def test_an_interrupted_large_call_stops_writing_to_out(model, served, monkeypatch):
    chunks = []

    def interrupted_once(running):
        if not chunks:
            chunks.extend(running)
            raise KeyboardInterrupt
        return wait(running)

    def one_chunk(chunk, call):
        both.wait(30)
        while threading.current_thread() is not caller and call.wanted():
            time.sleep(0.01)

    caller, both = threading.current_thread(), threading.Barrier(2)
    monkeypatch.setattr("moeserve.router.call.wait", interrupted_once)
    batch = check(served.source.spec, 0, *model.batch(), None)
    with closing(Chunker()) as chunker, pytest.raises(KeyboardInterrupt):
        chunker.run(batch, 8, Call(math.inf), one_chunk)
    assert [chunk.done() for chunk in chunks] == [True]


_FORKING = """
import os, sys, torch, moeserve

batch = torch.ones(1, 256), torch.tensor([[3]]), torch.ones(1, 1)
for route in ("direct", "router"):
    with moeserve.Client(sys.argv[1], route) as client:
        before = client.forward(0, *batch)
        if not os.fork():
            try:
                with client:
                    client.forward(0, *batch)
            except moeserve.InvalidRequest as error:
                print(error, flush=True)
            finally:
                os._exit(0)
        os.wait()
        assert torch.equal(client.forward(0, *batch), before)
"""


def test_a_forked_child_is_refused_the_parents_connections(served):
    printed = subprocess.check_output([sys.executable, "-c", _FORKING, served.address], text=True)
    assert printed.count("before a fork") == 2


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_call_cannot_be_traced_into_a_constant(model, client):
    with pytest.raises(InvalidRequest, match="use torch"):
        torch.jit.trace(lambda *batch: client.forward(0, *batch), tuple(model.batch()))


def test_a_result_lands_in_out_and_earlier_results_stay_intact(model, client):
    first = client.forward(0, *model.batch())
    kept, out = first.clone(), torch.full_like(first, torch.nan)
    assert client.forward(0, *model.batch(seed=1), out=out) is out
    assert torch.equal(out, client.forward(0, *model.batch(seed=1)))
    assert torch.equal(first, kept)


def test_minus_one_means_no_expert_whatever_its_weight(model, served, client):
    hidden, _, _ = model.batch(3)
    ids = torch.tensor([[3, -1], [-1, -1], [-1, 7]])
    weights = torch.tensor([[0.5, 9.0], [1.0, torch.nan], [torch.inf, 0.25]])
    hidden[1] = torch.nan
    y = client.forward(0, hidden, ids, weights)
    assert relative_error(y, model.reference(0, hidden, ids, weights)) < 0.06
    assert not y[1].any()
    assert torch.equal(client.forward(0, hidden[:1], ids[:1, :1], weights[:1, :1]), y[:1])
    assert not client.forward(0, hidden, torch.full_like(ids, -1), weights).any()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_token_and_dirty_buffers_reach_no_other_token(model, served, client, poison):
    for shard in served.shards.values():
        shard._arena.memory[: 1 << 20] = 0xFF  # NaN in every float format
    hidden, _, weights = model.batch(65)
    ids = torch.tensor([[1, -1]] + [[2, -1]] * 31 + [[3, -1]] * 33)
    expected = model.reference(0, hidden, ids, weights)
    hidden[5, 17] = poison
    y, good = client.forward(0, hidden, ids, weights), torch.arange(65) != 5
    assert not y[5].isfinite().any()
    assert relative_error(y[good], expected[good]) < 0.06
    assert_right(model, client)


@pytest.mark.parametrize("format", ["fp8-block", "mxfp8"])
def test_zero_tokens_and_zero_groups_are_not_divided_by_zero(tmp_path, format):
    zeros = synthetic.write(tmp_path, format, layers=1)
    hidden, ids, weights = zeros.batch()
    hidden[0], hidden[1, :128] = 0, 0
    with pool(zeros.folder, shards=2, tp=2) as started, Client(started.address) as client:
        y = client.forward(0, hidden, ids, weights)
    assert not y[0].any()
    assert relative_error(y[1], zeros.reference(0, hidden, ids, weights)[1]) < 0.07


def test_fp16_is_cast_last_when_intermediates_pass_its_range(tmp_path, route):
    large = synthetic.write(tmp_path, layers=1, gains=(300, 300, 2e-4))
    batch = large.batch(dtype=torch.float16)
    with pool(large.folder, 4, tp=2) as started, Client(started.address, route) as client:
        y = client.forward(0, *batch)
    assert relative_error(y, large.reference(0, *batch)) < 0.06


def test_a_batch_past_grpcs_default_message_size_works_in_inference_mode(model, client):
    with torch.inference_mode():
        assert_right(model, client, tokens=16384)


BAD_CALLS = {
    "layer 2 has no routed experts; the MoE layers are 0-1": lambda h, i, w: (2, h, i, w),
    "layer -1 has no routed": lambda h, i, w: (-1, h, i, w),
    "must be an integer": lambda h, i, w: (1.0, h, i, w),
    r"expected \[T, 256\]": lambda h, i, w: (0, h[:, :128], i, w),
    "2 dimensions": lambda h, i, w: (0, h[None], i, w),
    "hidden has dtype torch.float64": lambda h, i, w: (0, h.double(), i, w),
    "topk_ids has dtype": lambda h, i, w: (0, h, i.float(), w),
    "is a list": lambda h, i, w: (0, h, i.tolist(), w),
    r"topk_ids has shape \[3, 2\]": lambda h, i, w: (0, h, i[:3], w[:3]),
    "at most top_k": lambda h, i, w: (0, h, i.repeat(1, 2), w.repeat(1, 2)),
    "like topk_ids": lambda h, i, w: (0, h, i, w[:, :1]),
    "expert id 8": lambda h, i, w: (0, h, torch.full_like(i, 8), w),
    "expert id -2": lambda h, i, w: (0, h, torch.full_like(i, -2), w),
    "expert id 4294967296": lambda h, i, w: (0, h, torch.full(i.shape, 1 << 32), w),
    "holds data": lambda h, i, w: (0, h.to("meta"), i, w),
    "is a FakeTensor": lambda h, i, w: (0, FakeTensorMode().from_tensor(h), i, w),
    "timeout is nan": lambda h, i, w: (0, h, i, w, float("nan")),
    "out must be": lambda h, i, w: (0, h, i, w, 1, h[:3].clone()),
    "out overlaps hidden": lambda h, i, w: (0, h, i, w, 1, h),
}


def test_bad_calls_name_their_cause_and_reach_no_shard(model, served, client):
    before = [shard.load()[0].sum() for shard in served.shards.values()]
    for message, spoil in BAD_CALLS.items():
        with pytest.raises(InvalidRequest, match=message):
            client.forward(*spoil(*model.batch()))
    assert [shard.load()[0].sum() for shard in served.shards.values()] == before
    assert_right(model, client, timeout=float("inf"))


def test_threads_and_submitted_calls_share_a_client_and_get_their_own_rows(model, client):
    batches = [model.batch(1 + 3 * seed, seed) for seed in range(24)]
    futures = [client.submit(1, *batch) for batch in batches]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda batch: client.forward(1, *batch), batches))
    for batch, future, y in zip(batches, futures, results, strict=True):
        assert relative_error(y, model.reference(1, *batch)) < 0.06
        assert relative_error(future.result(), y) < 0.025
    assert isinstance(client.submit(9, *batches[0]).exception(), InvalidRequest)


def test_a_timeout_names_the_shard_and_the_client_stays_usable(model, route):
    with pool(model.folder, 1) as started, Client(started.address, route) as client:
        gate = Gate(started.shards[0])
        with pytest.raises(DeadlineExceeded, match="shard 0" if route == "direct" else "waiting"):
            client.forward(0, *model.batch(seed=1), timeout=0.3)
        gate.open()
        assert_right(model, client)


def test_closing_ends_running_calls_and_refuses_new_ones(model, route):
    with pool(model.folder, 1) as started:
        gate, client = Gate(started.shards[0]), Client(started.address, route)
        future = client.submit(0, *model.batch(), timeout=300)
        assert gate.entered.wait(30)
        client.close()
        assert isinstance(future.exception(30), moeserve.Error)
        with pytest.raises(InvalidRequest, match="closed"):
            client.forward(0, *model.batch())
        gate.open()


def test_auto_falls_back_to_grpc_and_says_why(model, closed_port, caplog, monkeypatch):
    with pool(model.folder, 6, copies=3) as started:
        describe = started.service.describe

        def with_an_unreachable_shard(request):
            reply = type(described := describe(request))()
            reply.CopyFrom(described)
            for shard in reply.shards[1:4]:  # all three copies of some experts
                shard.address = closed_port
            return reply

        monkeypatch.setattr(started.service, "describe", with_an_unreachable_shard)
        with caplog.at_level(logging.WARNING), Client(started.address) as client:
            assert client.route == "router"
            assert_right(model, client)
    assert f"shard 1 at {closed_port}" in caplog.text and "refused" in caplog.text


def test_connecting_fails_with_the_cause(served, closed_port):
    with pytest.raises(Unavailable, match=f"nothing listens at {closed_port}"):
        Client(closed_port, timeout=0.3)
    with pytest.raises(WrongModel, match="expects abc"):
        Client(served.address, fingerprint="abc")
    for address in ("localhost", "http://localhost:1", "localhost:99999", "", [], 50051, [1]):
        with pytest.raises(InvalidRequest, match="HOST:PORT"):
            Client(address)
    with pytest.raises(InvalidRequest, match="route 'fast'"):
        Client(served.address, route="fast")


def test_only_a_busy_client_looks_for_a_new_placement(model, monkeypatch):
    monkeypatch.setattr("moeserve.client._REFRESH_SECONDS", 0)
    with pool(model.folder, 2, copies=2) as started, Client(started.address) as client:
        known, batch = client._path.routes, model.batch(1)
        del started.endpoints[1]
        started.publish()
        for _ in range(60):
            client.forward(0, *batch)
        assert client._path.routes is known
        for _ in range(4):
            client.forward(0, *batch)
        eventually(lambda: len(client._path.routes.targets) == 1)


def test_an_idle_pool_and_client_never_wake(model, route):
    with pool(model.folder, 1) as started, Client(started.address, route) as client:
        assert_right(model, client)
        server = started.shards[0]._server
        eventually(lambda: server._timeout() is None)
        described = []
        started.service.describe = described.append
        time.sleep(0.3)
        assert server._timeout() is None and not described
