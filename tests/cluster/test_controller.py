"""Failures and changes under load. Every reply is checked against the reference."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import ray

import moeserve
from moeserve.checkpoint.source import Checkpoint
from moeserve.client import AdminClient
from moeserve.cluster.job import Job
from moeserve.cluster.keeper import Keeper
from moeserve.cluster.service import Router, Service
from moeserve.kernels.reference import relative_error
from moeserve.spec.settings import Settings
from moeserve.wire.credentials import Credentials
from tests import synthetic
from tests.services import (
    GatedCheckpoint,
    cases_for,
    check_answers,
    running,
    traffic,
    wait_for,
    wait_until_well,
)

pytestmark = pytest.mark.usefixtures("ray_cluster")


def placement(service):
    return {shard["id"]: shard["experts"] for shard in service.status()["shards"]}


def pids(service):
    return [shard["pid"] for shard in service.status()["shards"]]


@pytest.fixture(scope="module")
def gates(tmp_path_factory):
    return tmp_path_factory.mktemp("gates")


@pytest.fixture(scope="module")
def shared(traffic_model, gates, ray_cluster):
    settings = Settings(traffic_model, shards=2, device="cpu", port=0, frozen_after=4)
    checkpoint = GatedCheckpoint.around(Checkpoint.open(traffic_model), gates)
    with Service(settings, checkpoint, Credentials()) as service:
        yield service


@pytest.fixture
def service(shared, gates):
    """Two shards with one copy."""
    wait_until_well(shared)
    yield shared
    for gate in gates.iterdir():
        gate.unlink()


@pytest.fixture
def admin(service):
    with AdminClient(service.address, timeout=120) as admin:
        yield admin


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_with_one_copy_calls_wait_for_a_lost_shards_replacement(
    service, admin, traffic_model, gates, how
):
    victim, case = service.status()["shards"][1], cases_for(traffic_model)[12]
    with traffic(service.address, traffic_model), moeserve.Client(service.address) as hasty:
        (gates / "hold").touch()
        os.kill(victim["pid"], how)
        try:
            with pytest.raises(moeserve.Error, match="shard 1"):
                hasty.forward(case.layer, *case.inputs, timeout=2)
            assert wait_for(lambda: admin.status()["uncovered"]) == victim["experts"]
            assert not admin.status()["ready"]
        finally:
            (gates / "hold").unlink()
        replaced = wait_until_well(service, without=victim["pid"])["shards"][1]
    assert replaced["experts"] == victim["experts"]
    assert replaced["restarts"] == victim["restarts"] + 1
    assert not running(victim["pid"])


@pytest.mark.parametrize(
    "how",
    [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)],
    ids=["killed", "frozen"],
)
def test_a_new_controller_adopts_the_shards_while_traffic_goes_on(service, traffic_model, how):
    before, controller = (pids(service), placement(service)), service.status()["controller"]["pid"]
    with traffic(service.address, traffic_model) as flows:
        os.kill(controller, how)
        flows()
        wait_until_well(service, without=controller)
    assert (pids(service), placement(service)) == before


@pytest.mark.slow
def test_a_dead_controller_is_replaced_even_if_silence_never_counts(traffic_model):
    with moeserve.serve(traffic_model, device="cpu", port=0, frozen_after="inf") as service:
        os.kill(controller := service.status()["controller"]["pid"], signal.SIGKILL)
        wait_until_well(service, without=controller)


def test_a_model_saved_over_the_served_one_fails_a_move_and_changes_no_answer(tmp_path):
    model = synthetic.write(tmp_path)
    with moeserve.serve(tmp_path, shards=2, device="cpu", port=0) as service:
        synthetic.write(tmp_path, seed=1)
        with AdminClient(service.address) as admin, pytest.raises(moeserve.Error, match="changed"):
            admin.scale(1)
        check_answers(service.address, model)


def test_more_processes_than_memory_holds_are_refused_before_any_starts(service, admin):
    if ray.cluster_resources()["memory"] > 300 << 30:
        pytest.skip("this machine could hold the most shards that a pool may have")
    before = pids(service)
    with pytest.raises(moeserve.InvalidRequest, match=r"320\.0 GiB for the processes alone"):
        admin.scale(1024)
    assert pids(service) == before


def heat(client, service, case):
    """In each layer, load two experts that only one shard holds, until the controller knows."""

    def counted():
        return sum(shard["tokens"] for shard in service.status()["shards"])

    before, tokens, (first, second) = counted(), 2048, placement(service).values()
    hidden, ids, weights = (tensor[:1].repeat(tokens, 1) for tensor in case.inputs)
    for layer in first:
        these, those = set(first[layer]), set(second[layer])
        alone = sorted(max(these - those, those - these, key=len))
        client.forward(int(layer), hidden, ids.copy_(ids.new_tensor(alone[:2])), weights)
    wait_for(lambda: counted() >= before + len(first) * tokens)


def test_replies_stay_the_same_through_20_moves(service, admin, traffic_model):
    case = cases_for(traffic_model)[11]
    with traffic(service.address, traffic_model), moeserve.Client(service.address) as client:
        first = client.forward(case.layer, *case.inputs)
        for _ in range(20):
            before = placement(service)
            heat(client, service, case)
            result = admin.rebalance()
            assert result["after"] < result["before"]
            assert placement(service) != before
            assert relative_error(client.forward(case.layer, *case.inputs), first) < 0.025


def test_a_move_that_fails_halfway_changes_nothing(service, admin, traffic_model, gates):
    before, case = (pids(service), placement(service)), cases_for(traffic_model)[11]
    (gates / "fail").touch()
    with traffic(service.address, traffic_model), moeserve.Client(service.address) as client:
        heat(client, service, case)
        with pytest.raises(moeserve.Error, match=r"shard \d: the disk has gone"):
            admin.rebalance()
        with pytest.raises(moeserve.Error, match=r"shard \d: the disk has gone"):
            admin.scale(1)
    assert (pids(service), placement(service)) == before
    wait_for(lambda: not service.status()["error"])


@pytest.mark.parametrize("victim", ["shard", pytest.param("controller", marks=pytest.mark.slow)])
def test_a_scale_that_is_cut_short_leaves_the_old_placement(
    service, admin, traffic_model, gates, victim
):
    before = pids(service), placement(service)
    (gates / "hold").touch()
    with traffic(service.address, traffic_model), ThreadPoolExecutor(1) as thread:
        scaling = thread.submit(admin.scale, 3)
        wait_for((gates / "waiting").exists)
        with pytest.raises(moeserve.InvalidRequest, match="busy scaling to 3 shards"):
            admin.rebalance()
        status = service.status()
        newcomer = status["shards"][2]["pid"]
        os.kill(newcomer if victim == "shard" else status["controller"]["pid"], signal.SIGKILL)
        with pytest.raises(moeserve.Unavailable):
            scaling.result()
        wait_until_well(service, without=newcomer)
    assert (pids(service), placement(service)) == before
    wait_for(lambda: not running(newcomer))


def test_scaling_up_and_down_fails_no_request(service, admin, traffic_model):
    with traffic(service.address, traffic_model) as flows:
        admin.scale(3)
        assert [len(experts["0"]) for experts in placement(service).values()] == [8, 8, 8]
        flows()
        leaving = pids(service)[2]
        admin.scale(2)
        assert [len(experts["0"]) for experts in placement(service).values()] == [12, 12]
    wait_for(lambda: not running(leaving))


def test_a_shard_count_that_cannot_work_is_refused(admin):
    with pytest.raises(moeserve.InvalidRequest, match="from 1 to 1024"):
        admin.scale(5000)


@pytest.mark.slow
def test_new_settings_apply_to_the_running_pool_and_shards_exit_once_it_is_deleted(traffic_model):
    settings = Settings(traffic_model, name="kept", device="cpu", port=0, linger=8)
    checkpoint = Checkpoint.open(traffic_model)
    job = Job(settings, checkpoint, checkpoint.fingerprint)
    old = ray.remote(Keeper).remote(job)
    router = Router(settings, Credentials())
    router.follow(job.namespace)
    try:
        with traffic(router.service.address, traffic_model):
            (first,) = pids(router.link)
            settings = replace(settings, shards=2, rebalance_every=1)
            new = ray.remote(Keeper).remote(replace(job, settings=settings))
            ray.get(new.namespace.remote())
            ray.kill(old)
            wait_for(lambda: len(pids(router.link)) == 2)
            shards = [shard["pid"] for shard in wait_until_well(router.link)["shards"]]
            assert first in shards
            even = placement(router.link)
            wait_for(lambda: placement(router.link) != even)  # the traffic is skewed
        ray.kill(new)
        wait_for(lambda: not any(map(running, shards)))
    finally:
        router.stop()
    assert not [a for a in ray.util.list_named_actors(True) if "kept" in a["namespace"]]
