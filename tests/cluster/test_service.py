"""Starting a service: what it answers, and what it refuses."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
import ray
from grpc_health.v1 import health_pb2, health_pb2_grpc

import moeserve
from moeserve.bench.chaos_faults import free_port
from moeserve.checkpoint.source import Checkpoint
from moeserve.client import AdminClient
from moeserve.cluster.job import Job
from moeserve.cluster.runtime import check_shared_memory
from moeserve.cluster.service import Service
from moeserve.cluster.shard_actor import ShardActor
from moeserve.kernels.reference import relative_error
from moeserve.spec.settings import Settings
from moeserve.v1 import experts_pb2, experts_pb2_grpc
from moeserve.wire.credentials import Credentials
from tests import synthetic
from tests.manual import run_example
from tests.services import CONTRACT, LONG, GatedCheckpoint, check_answers, running, wait_for

pytestmark = pytest.mark.usefixtures("ray_cluster")
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("format", "tp"),
    [
        ("fp8-block", 1),
        ("mxfp8", 2),
        *(pytest.param("fp8-block", tp, marks=slow) for tp in (2, 3, 4)),
        *(pytest.param("mxfp8", tp, marks=slow) for tp in (1, 3, 4)),
    ],
)
def test_answers_meet_the_contract_on_1_to_4_shards(tmp_path, format, tp):
    model = synthetic.write(tmp_path, format, intermediate=640)
    cores = min(len(psutil.Process().cpu_affinity()), int(ray.cluster_resources()["CPU"]))
    with (
        moeserve.serve(tmp_path, shards=tp, tp=tp, device="cpu", port=0) as service,
        AdminClient(service.address, timeout=120) as admin,
    ):
        for shards in range(tp, 5, tp):
            admin.scale(shards)

            def shares_the_cores(shards=shards):
                check_answers(service.address, model, route="router")
                threads = [shard["threads"] for shard in service.status()["shards"]]
                return threads == [max(1, cores // shards)] * shards

            wait_for(shares_the_cores)
            check_answers(service.address, model, route="direct")
        pids = {shard["pid"] for shard in service.status()["shards"]}
    assert len(pids) == shards
    wait_for(lambda: not any(map(running, pids)))


@slow
def test_the_manuals_example_serves_two_copies_of_two_slices(tmp_path, capsys):
    run_example("docs/operation.md", model=synthetic.write(tmp_path).folder)
    assert capsys.readouterr().out.count("'state': 'ready'") == 4 + 1  # and the controller


def test_a_slow_load_is_not_ready_not_killed_and_split_on_block_edges(tmp_path):
    model = synthetic.write(tmp_path / "model", intermediate=384)
    checkpoint = GatedCheckpoint.around(Checkpoint.open(model.folder), tmp_path)
    delay, port = 60 if LONG else 3, free_port()
    settings = Settings(model.folder, shards=2, tp=2, device="cpu", port=port, frozen_after=2)
    address, batch, seen = f"127.0.0.1:{port}", model.batch(), []

    def call():
        with moeserve.Client(address, timeout=300) as client:
            return client.forward(1, *batch)

    def health(name):
        request = health_pb2.HealthCheckRequest(service=name)
        return health_pb2_grpc.HealthStub(channel).Check(request, 60, wait_for_ready=True).status

    (tmp_path / "hold").touch()
    with ThreadPoolExecutor(2) as threads, grpc.insecure_channel(address) as channel:
        starting = threads.submit(Service, settings, checkpoint, Credentials(), seen.append)
        early = threads.submit(call)
        try:
            held_until = float("inf")
            while time.monotonic() < held_until and not starting.done():
                assert health("") == health_pb2.HealthCheckResponse.NOT_SERVING
                assert health("liveness") == health_pb2.HealthCheckResponse.SERVING
                with pytest.raises(grpc.RpcError) as refusal:
                    experts_pb2_grpc.ExpertsStub(channel).Forward(experts_pb2.ForwardRequest(), 30)
                assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE
                if (tmp_path / "waiting").exists():
                    held_until = min(held_until, time.monotonic() + delay)
                time.sleep(0.2)
            assert not early.done()
        finally:
            (tmp_path / "hold").unlink()
            service = starting.result()
        with service:
            assert relative_error(early.result(), model.reference(1, *batch)) < CONTRACT
            shards = service.status()["shards"]
    assert sorted(shard["rows"] for shard in shards) == [[0, 256], [256, 384]]
    assert [shard["restarts"] for shard in shards] == [0, 0]
    assert "load" in {
        s["progress"][0] for status in seen for s in status["shards"] if s["progress"]
    }


def test_a_split_that_cannot_be_made_is_refused_before_weights_are_read(tmp_path):
    synthetic.write(tmp_path, intermediate=384)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(moeserve.InvalidRequest, match=r"--tp 4 cannot split 3 blocks.*use 1 to 3"):
        moeserve.serve(tmp_path, shards=4, tp=4, port=0)


@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_a_broken_download_is_named_and_the_service_never_starts(tmp_path, damage):
    synthetic.write(tmp_path, files=3)
    file = tmp_path / "model-00002-of-00003.safetensors"
    if damage == "cut":
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    else:
        file.unlink()
    port = free_port()
    with pytest.raises(moeserve.CheckpointError, match=file.name):
        moeserve.serve(tmp_path, shards=2, port=port)
    socket.create_server(("127.0.0.1", port)).close()  # the router has gone


def test_a_file_that_is_cut_only_on_a_shards_node_is_named_too(tmp_path):
    synthetic.write(tmp_path, files=3)
    file, seen = tmp_path / "model-00003-of-00003.safetensors", []

    def cut_once_checked(status):
        if not seen:
            file.write_bytes(file.read_bytes()[:5000])
        seen.append(status)

    with pytest.raises(moeserve.CheckpointError, match=f"shard 0: .*{file.name}"):
        moeserve.serve(tmp_path, device="cpu", port=0, progress=cut_once_checked)
    assert not any(status["ready"] for status in seen)
    wait_for(lambda: not ray.util.list_named_actors(all_namespaces=True))


@slow
def test_a_shard_that_keeps_dying_while_it_loads_ends_the_start(traffic_model, tmp_path):
    (tmp_path / "crash").touch()
    checkpoint = GatedCheckpoint.around(Checkpoint.open(traffic_model), tmp_path)
    with pytest.raises(moeserve.Unavailable, match="shard 0: its process died 3 times"):
        Service(Settings(traffic_model, device="cpu", port=0), checkpoint, Credentials())


def test_a_shard_on_another_node_than_a_loopback_router_says_what_to_change(traffic_model):
    checkpoint = Checkpoint.open(traffic_model)
    job = Job(Settings(traffic_model, device="cpu"), checkpoint, checkpoint.fingerprint)
    shard = ray.remote(ShardActor).remote(job, "another-node")
    error = wait_for(lambda: ray.get(shard.poll.remote(None, 1)).error)
    ray.kill(shard)
    assert "use --host 0.0.0.0 or --shard-interface" in str(error)


def test_a_model_too_big_for_the_machine_is_refused_from_its_config(tmp_path):
    huge = {"num_experts": 512, "num_hidden_layers": 90, "hidden_size": 16384}
    config = synthetic.build(layers=1).config | huge | {"moe_intermediate_size": 16384}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(moeserve.InvalidRequest, match=r"too big for this machine.* need .*iB"):
        moeserve.serve(tmp_path, port=0)


def test_a_port_in_use_is_named(traffic_model):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(moeserve.InvalidRequest, match=f"port {port} is already in use"):
            moeserve.serve(traffic_model, port=port)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"host": "0.0.0.0"}, "needs a token .* or --insecure"),
        ({"shard": 2}, "unknown setting shard"),
        ({"device": "cpu", "gpus_per_shard": 0.5}, "--gpus-per-shard needs GPUs"),
        ({"device": "cpu", "shards": 2, "shard_resource": "x"}, "cannot place 2 .* need 1 x each"),
        ({"ray_address": "127.0.0.1:1"}, "connected to another Ray cluster"),
    ],
)
def test_settings_that_cannot_be_met_are_refused(traffic_model, settings, message):
    with pytest.raises(moeserve.InvalidRequest, match=message):
        moeserve.serve(traffic_model, port=0, **settings)


def test_too_little_shared_memory_is_reported_with_the_setting_to_change():
    with pytest.raises(moeserve.InvalidRequest, match=r"/dev/shm has \d+ MiB free.*--shm-size"):
        check_shared_memory(needed=1 << 60)
