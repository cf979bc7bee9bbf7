"""The gRPC service as other clients see it."""

import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest
import torch
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from prometheus_client.parser import text_string_to_metric_families

from moeserve import Client, DeadlineExceeded, InvalidRequest
from moeserve.kernels.reference import relative_error
from moeserve.router.service import RouterService
from moeserve.v1 import experts_pb2 as pb
from moeserve.v1.experts_pb2_grpc import ExpertsStub
from moeserve.wire import channel as settings
from moeserve.wire import tensors
from moeserve.wire.credentials import Credentials
from tests import pools
from tests.pools import Gate, assert_right, eventually, pool

model, route = pools.model, pools.route
ROOT = Path(__file__).parents[2]
Health = health_pb2.HealthCheckResponse


@pytest.fixture(scope="module")
def served(model):
    with pool(model.folder, 2, router={"metrics_port": 0}, metrics_port=0) as started:
        yield started


@contextmanager
def stub_for(address):
    with settings.open_channel(address, Credentials()) as channel:
        yield ExpertsStub(channel)


def request_for(batch, layer=0):
    fields = [part for n, tensor in enumerate(batch, 2) for part in tensors.encode(tensor, n)]
    request = pb.ForwardRequest.FromString(b"".join(fields))
    request.layer = layer
    return request


def refusal(call, *args, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*args, **options)
    return caught.value.code(), caught.value.details()


def health_of(address, name=""):
    with settings.open_channel(address, Credentials()) as channel:
        stub = health_pb2_grpc.HealthStub(channel)
        return stub.Check(health_pb2.HealthCheckRequest(service=name)).status


def scrape(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


STUBS_ONLY = """
import sys, grpc, experts_pb2 as pb, experts_pb2_grpc
stub = experts_pb2_grpc.ExpertsStub(grpc.insecure_channel(sys.argv[1]))
model = stub.Describe(pb.DescribeRequest()).model
def tensor(name, dtype, width):
    return pb.Tensor(dtype=dtype, shape=[16, width], data=open(name, "rb").read())
request = pb.ForwardRequest(
    layer=model.layers[1].number,
    fingerprint=model.fingerprint,
    hidden=tensor("hidden", pb.DTYPE_BFLOAT16, model.hidden),
    topk_ids=tensor("ids", pb.DTYPE_INT32, model.top_k),
    topk_weights=tensor("weights", pb.DTYPE_FLOAT32, model.top_k),
)
replies = [stub.Forward(request), *stub.ForwardStream(iter([request] * 2))]
assert not any(name.startswith("moeserve") for name in sys.modules)
sys.stdout.buffer.write(b"".join(reply.output.data for reply in replies))
"""


def protoc(*arguments):
    python = ROOT / ".tools/protoc/bin/python"
    subprocess.run([python, "-m", "grpc_tools.protoc", *arguments], check=True)


@pytest.mark.slow
def test_a_client_with_only_generated_stubs_gets_the_same_bytes(model, served, tmp_path):
    outputs = f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"
    protoc(f"--proto_path={ROOT}/protos/moeserve/v1", *outputs, "experts.proto")
    batch = model.batch()
    for name, tensor in zip(("hidden", "ids", "weights"), batch, strict=True):
        (tmp_path / name).write_bytes(tensors.flat(tensor).tobytes())
    got = subprocess.check_output([sys.executable, "-c", STUBS_ONLY, served.address], cwd=tmp_path)
    with Client(served.address) as client:
        assert got == tensors.flat(client.forward(1, *batch)).tobytes() * 3


@pytest.mark.slow
def test_the_committed_stubs_are_those_of_the_proto_files(tmp_path):
    protos = sorted((ROOT / "protos").rglob("*.proto"))
    protoc(f"--proto_path={ROOT}/protos", f"--python_out={tmp_path}", *protos)
    generated = sorted(tmp_path.rglob("*.py"))
    assert len(generated) == len(protos)
    for path in generated:
        assert path.read_text() == (ROOT / path.relative_to(tmp_path)).read_text()


def test_reflection_lists_the_services_and_their_messages(served):
    with settings.open_channel(served.address, Credentials()) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {"moeserve.v1.Experts", "moeserve.v1.Admin"} <= set(database.get_services())
        assert database.FindFileContainingSymbol("moeserve.v1.Experts").message_type


def test_bad_requests_get_invalid_argument_and_the_service_goes_on(model, served):
    spoilers = {
        "has 8191 bytes": lambda r: setattr(r.hidden, "data", r.hidden.data[:-1]),
        "impossible shape": lambda r: r.hidden.shape.__setitem__(0, -16),
        "takes 1099511627264": lambda r: r.hidden.shape.__setitem__(0, (1 << 31) - 1),
        "3 dimensions": lambda r: r.hidden.shape.append(1),
        "topk_ids is missing": lambda r: r.ClearField("topk_ids"),
        "dtype 99": lambda r: setattr(r.hidden, "dtype", 99),
        "topk_ids has dtype": lambda r: setattr(r.topk_ids, "dtype", pb.DTYPE_FLOAT32),
        "layer 7": lambda r: setattr(r, "layer", 7),
        "expert id 134744072": lambda r: setattr(r.topk_ids, "data", b"\x08" * 128),
    }
    with stub_for(served.address) as stub:
        for message, spoil in spoilers.items():
            spoil(request := request_for(model.batch()))
            for call in (stub.Forward, lambda request: list(stub.ForwardStream(iter([request])))):
                code, details = refusal(call, request)
                assert code is StatusCode.INVALID_ARGUMENT and message in details
        assert list(stub.Forward(request_for(model.batch(0))).output.shape) == [0, 256]


def test_a_large_message_works_and_one_past_the_limit_is_refused_with_both_sizes(model, served):
    with stub_for(served.address) as stub:
        too_large = pb.ForwardRequest(hidden=pb.Tensor(data=bytes(settings.MAX_MESSAGE_BYTES)))
        code, details = refusal(stub.Forward, too_large)
        assert code is StatusCode.RESOURCE_EXHAUSTED
        assert f"{too_large.ByteSize()} vs. {settings.MAX_MESSAGE_BYTES}" in details
        batch = model.batch(16384)
        y = tensors.decode(stub.Forward(request_for(batch)).output, "output")
    assert relative_error(y, model.reference(0, *batch)) < 0.06


def test_a_starting_pool_is_not_ready_and_the_client_waits_for_it(model):
    with pool(model.folder, 2) as started:
        late = started.endpoints.pop(1)
        service = started.start_router(metrics_port=0)
        ready = f"http://127.0.0.1:{service.metrics_port}/ready"
        assert health_of(service.address) == Health.NOT_SERVING
        assert health_of(service.address, "liveness") == Health.SERVING
        with pytest.raises(urllib.error.HTTPError, match="503"):
            urllib.request.urlopen(ready)
        with stub_for(service.address) as stub:
            assert refusal(stub.Forward, request_for(model.batch()))[0] is StatusCode.UNAVAILABLE
        with ThreadPoolExecutor(1) as thread:
            connecting = thread.submit(Client, service.address)
            time.sleep(0.2)
            assert not connecting.done()
            started.endpoints[1] = late
            started.publish()
            with connecting.result() as client:
                assert_right(model, client)
        assert health_of(service.address) == Health.SERVING
        assert urllib.request.urlopen(ready).status == 200


def test_a_port_in_use_is_named_and_a_range_skips_it(served):
    port = served.service.port
    with pytest.raises(InvalidRequest, match=f"port {port} is already in use"):
        RouterService(served, port=port)
    with pytest.raises(InvalidRequest, match="cannot listen on"):
        RouterService(served, port=99999)
    assert served.start_router(range(port, 1 << 16)).port > port


def test_past_its_limit_the_router_refuses_at_once_and_the_client_backs_off(model):
    with (
        pool(model.folder, 1, router={"max_in_flight": 2}) as started,
        stub_for(started.address) as stub,
        Client(started.address, "router") as client,
    ):
        gate, request = Gate(started.shards[0]), request_for(model.batch())
        running = [stub.Forward.future(request) for _ in range(2)]
        eventually(lambda: started.service.in_flight == 2)
        assert refusal(stub.Forward, request) == (
            StatusCode.RESOURCE_EXHAUSTED,
            "the router is at its limit of 2 requests",
        )
        threading.Timer(0.2, gate.open).start()
        assert_right(model, client)
        assert running[0].result() == running[1].result()


def test_a_cancelled_call_is_dropped_from_the_shards_queue(model):
    with pool(model.folder, 1) as started, stub_for(started.address) as stub:
        gate, request = Gate(shard := started.shards[0]), request_for(model.batch())
        running = stub.Forward.future(request)
        assert gate.entered.wait(30)
        queued = stub.Forward.future(request)
        eventually(lambda: shard.stats()["queued"] == 1)
        queued.cancel()
        eventually(lambda: shard.stats()["queued"] == 0)
        gate.open()
        running.result()
        eventually(lambda: shard.stats()["requests"] == 1 and not shard.stats()["in_flight"])


def test_half_of_two_thousand_calls_time_out_and_nothing_is_left_behind(model, route):
    batches = [model.batch(4 + seed, seed) for seed in range(16)]

    def call(caller):
        expected, expired = model.reference(0, *batches[caller]), 0
        for number in range(125):
            try:
                timeout = 60 if number % 2 else 0.0001 * (1 + number)
                y = client.forward(0, *batches[caller], timeout=timeout)
                assert relative_error(y, expected) < 0.07
            except DeadlineExceeded:
                assert number % 2 == 0
                expired += 1
        return expired

    with pool(model.folder, 1) as started, Client(started.address, route) as client:
        with ThreadPoolExecutor(16) as threads:
            assert sum(threads.map(call, range(16))) > 0
        shard = started.shards[0]
        idle = {"queued": 0, "in_flight": 0, "queue_bytes": 0}.items()
        eventually(lambda: idle <= shard.stats().items() and not started.service.in_flight)
        eventually(lambda: shard.stats()["connections"] <= 16)
        assert_right(model, client)


@pytest.mark.slow
def test_pings_during_a_silent_minute_and_while_idle_end_no_connection(model):
    with (
        pool(model.folder, 1) as started,
        stub_for(started.address) as stub,
        settings.open_channel(started.address, Credentials()) as idle,
    ):
        grpc.channel_ready_future(idle).result(30)
        states = []
        idle.subscribe(states.append)
        gate = Gate(started.shards[0])
        threading.Timer(60, gate.open).start()
        assert stub.Forward(request_for(model.batch())).output.data
        assert states == [grpc.ChannelConnectivity.READY]


def test_metrics_count_requests_passes_and_each_experts_load(model):
    with (
        pool(model.folder, 1, router={"metrics_port": 0}, metrics_port=0) as started,
        Client(started.address, "router") as client,
    ):
        shard, batch = started.shards[0], model.batch(300)
        batch[1][0] = torch.tensor([3, -1])
        for _ in range(9):
            client.forward(1, *batch)
        eventually(lambda: shard.stats()["tokens"] == 2700)
        load = 9 * batch[1][batch[1] >= 0].bincount()
        assert shard.load()[1].tolist() == load.tolist() and not shard.load()[0].any()
        seen = scrape(started.service.metrics_port) | scrape(shard.metrics_port)
    expected = {
        ("moeserve_router_requests_total", "OK"): 9,
        ("moeserve_router_tokens_total",): 2700,
        ("moeserve_router_seconds_count", "shards"): 9,
        ("moeserve_router_shard_up", "0"): 1,
        ("moeserve_router_uncovered_experts",): 0,
        ("moeserve_shard_batch_tokens_sum",): 2700,
        ("moeserve_shard_seconds_count", "compute"): 9,
        ("moeserve_shard_expert_tokens_total", "3"): int(load[3]),
        ("moeserve_shard_layer_tokens_total", "1"): int(load.sum()),
        ("moeserve_shard_compiles_after_ready_total",): 0,
        ("moeserve_shard_memory_bytes", "weights"): 2 * 8 * 3 * 256 * 256 * 2,
    }
    assert {name: seen[name] for name in expected} == expected
