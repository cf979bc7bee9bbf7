"""One pool, with two copies, a token and TLS, on three Ray nodes in network namespaces.

The tests run in order, since the last one takes a node away for good.
"""

import os
import signal
import time
from collections import defaultdict

import pytest

from moeserve.client import AdminClient
from tests.cluster.nodes import cluster
from tests.services import LONG, traffic, wait_for, wait_until_well

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def nodes():
    with cluster(workers=3) as nodes:
        yield nodes


@pytest.fixture(scope="module")
def address(nodes, traffic_model):
    nodes.serve(nodes.workers[0], traffic_model)
    return f"{nodes.workers[0].address}:50051"


@pytest.fixture
def admin(nodes, address):
    with AdminClient(address, nodes.credentials, timeout=120) as admin:
        wait_until_well(admin)
        yield admin


@pytest.fixture
def flows(nodes, address, traffic_model):
    """No call may take as long as it takes to replace a shard or a node."""
    with traffic(address, traffic_model, credentials=nodes.credentials, timeout=10) as flows:
        yield flows


def pids(status):
    return [shard["pid"] for shard in status["shards"]]


def machines_per_expert(status):
    machines = defaultdict(set)
    for shard in status["shards"]:
        for layer, experts in shard["experts"].items():
            for expert in experts:
                machines[layer, expert].add(shard["machine"])
    return {len(found) for found in machines.values()}


def wait_until_copies_are_apart(admin):
    """Ray restarts a shard on any node, so the controller may have copies to move."""

    def apart():
        status = wait_until_well(admin)
        nodes = {shard["node"] for shard in status["shards"]}
        return machines_per_expert(status) == {min(2, len(nodes))} and status

    return wait_for(apart)


def test_shards_spread_over_the_nodes_and_copies_over_machines(nodes, admin):
    status = admin.status()
    assert {shard["node"] for shard in status["shards"]} == {h.address for h in nodes.workers}
    assert machines_per_expert(status) == {2}


def test_a_partition_between_a_shard_and_its_callers_fails_no_call(nodes, admin, flows):
    before, router, victim = pids(admin.status()), *nodes.workers[:2]
    with victim.cut_off(router.address, nodes.outside):
        flows(100)
    assert pids(wait_until_well(admin)) == before


def test_the_head_returns_with_no_reload_and_then_replaces_a_shard(nodes, admin, flows):
    before = admin.status()
    nodes.head.power_off()
    back = time.monotonic() + (90 if LONG else 2)
    while time.monotonic() < back:
        flows()
    assert admin.status()["ready"]
    nodes.start_head()
    flows()
    assert pids(wait_until_well(admin)) == pids(before)

    victim = before["shards"][0]["pid"]
    os.kill(victim, signal.SIGKILL)
    assert pids(wait_until_well(admin, without=victim))[1:] == pids(before)[1:]


def test_a_shard_whose_node_is_cut_off_restarts_on_another(nodes, admin, flows, traffic_model):
    before = wait_until_copies_are_apart(admin)
    shards = before["shards"]
    lost = next(h for h in nodes.workers[1:] if h.address in {s["node"] for s in shards})
    stranded = nodes.serve(lost, traffic_model)
    with lost.cut_off():
        flows(100)
        wait_for(lambda: lost.address not in {s["node"] for s in admin.status()["shards"]})
        wait_until_well(admin)
    assert stranded.wait(120) == 1
    assert "error: Ray has lost the node" in nodes.log(lost)
    status = wait_until_copies_are_apart(admin)
    assert status["controller"] == before["controller"]
    assert {s["pid"] for s in shards if s["node"] != lost.address} < set(pids(status))
