"""Shards and routers that die, freeze, drain, move and are replaced, under checked traffic."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moeserve import Client, DeadlineExceeded, Unavailable
from moeserve.bench.service.pool import ProcessPool
from moeserve.checkpoint.source import Checkpoint
from moeserve.client import AdminClient
from moeserve.errors import WrongModel
from moeserve.kernels.reference import relative_error
from moeserve.wire.address import split
from tests import pools
from tests.pools import Gate, assert_right, eventually, pool, round_robin, traffic

model, other_model, route = pools.model, pools.other_model, pools.route


def processes(model, shards, copies=1, **options):
    source = Checkpoint.open(model.folder)
    placement = round_robin(source.spec, shards, copies=copies)
    return ProcessPool(source, placement, **options), placement


def test_with_two_copies_a_killed_shard_fails_no_call(model, route):
    started, _ = processes(model, 3, copies=2)
    with started, Client(started.address, route) as client, traffic(model, client):
        started.shards[1].close()


def test_with_two_copies_a_frozen_shard_is_left_and_is_used_again_when_it_thaws(model, route):
    started, _ = processes(model, 2, copies=2)
    with started, Client(started.address, route) as client, traffic(model, client) as progress:
        os.kill(started.shards[0].pid, signal.SIGSTOP)
        progress(30)
        os.kill(started.shards[0].pid, signal.SIGCONT)
        served = started.stats(0)["requests"]
        eventually(lambda: started.stats(0)["requests"] > served + 10)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_with_one_copy_calls_name_the_lost_shard_or_wait_for_its_replacement(model, route, fault):
    started, placement = processes(model, 2)
    with started, Client(started.address, route) as client:
        assert_right(model, client)
        os.kill(started.shards[1].pid, fault)
        with pytest.raises(DeadlineExceeded, match="shard 1"):
            client.forward(0, *model.batch(), timeout=1)
        hidden, ids, weights = model.batch()
        elsewhere = client.forward(0, hidden, ids // 2 * 2, weights)  # shard 0 has the even ones
        assert relative_error(elsewhere, model.reference(0, hidden, ids // 2 * 2, weights)) < 0.06
        waiting = client.submit(0, hidden, ids, weights, timeout=60)
        started.start_shards([placement.shards[1]])
        assert relative_error(waiting.result(), model.reference(0, hidden, ids, weights)) < 0.06


def test_a_slow_pass_is_not_mistaken_for_a_frozen_shard(model):
    with pool(model.folder, 2, copies=2) as started, Client(started.address) as client:
        gates = [Gate(shard) for shard in started.shards.values()]
        failovers = []
        client._path._on_failover = failovers.append
        future = client.submit(0, *model.batch(2000))
        time.sleep(2)
        for gate in gates:
            gate.open()
        future.result()
        assert not failovers


def test_status_and_readiness_name_the_uncovered_experts(model):
    with pool(model.folder, 2) as started, AdminClient(started.address) as admin:
        assert admin.status()["ready"]
        del started.endpoints[1]
        started.publish()
        status = admin.status()
        assert not status["ready"] and status["uncovered"] == {"0": [1, 3, 5, 7], "1": [1, 3, 5, 7]}


def test_moving_experts_under_a_stale_client_changes_no_answer(model, route):
    with pool(model.folder, 2) as started, Client(started.address, route) as client:
        before = client.forward(0, *model.batch())
        with traffic(model, client):
            for move in range(20):
                expert = move % 8
                source = 0 if expert in started.shards[0].experts()[0] else 1
                started.shards[1 - source].add({0: [expert], 1: [expert]})
                # Dropped before anyone is told, so that every caller must be redirected.
                started.shards[source].drop({0: [expert], 1: [expert]})
                for number, shard in started.shards.items():
                    started.assign(number, shard.experts())
                assert relative_error(client.forward(0, *model.batch()), before) < 0.025


def test_a_client_with_several_routers_survives_the_loss_of_one(model, route):
    started, placement = processes(model, 2, routers=2)
    with started, Client(started.address, route) as client, traffic(model, client) as progress:
        started.routers.pop(0).close()
        progress()
        started.shards[0].close()  # a direct client now needs the other router too
        started.start_shards([placement.shards[0]])


@pytest.mark.slow
def test_a_client_leaves_a_frozen_router(model):
    started, _ = processes(model, 1, routers=2)
    with started, Client(started.address, "router") as client, traffic(model, client):
        os.kill(started.routers[0].pid, signal.SIGSTOP)


def test_a_name_with_several_addresses_survives_the_loss_of_one(model):
    with pool(model.folder, 1) as started:
        # gRPC resolves localhost to both 127.0.0.1 and ::1.
        started.start_router(port=started.service.port, host="::1")
        with (
            Client(f"localhost:{started.service.port}", "router") as client,
            traffic(model, client),
        ):
            started.service.stop(0)


def test_a_draining_router_finishes_its_calls_and_turns_new_ones_away(model):
    with pool(model.folder, 1) as started, Client(started.address, "router") as client:
        gate, batch = Gate(started.shards[0]), model.batch()
        running = client.submit(0, *batch)
        assert gate.entered.wait(30)
        draining = threading.Thread(target=started.service.stop, args=(60,))
        draining.start()
        eventually(lambda: not started.service.ready)
        with pytest.raises(Unavailable):
            client.forward(0, *batch, timeout=0.3)
        gate.open()
        assert relative_error(running.result(), model.reference(0, *batch)) < 0.06
        draining.join(30)
        assert not draining.is_alive()


def test_a_draining_shard_answers_what_it_has_accepted(model):
    with pool(model.folder, 1) as started, Client(started.address) as client:
        gate = Gate(shard := started.shards[0])
        running = client.submit(0, *model.batch())
        assert gate.entered.wait(30)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(shard.stop, 60)
            eventually(lambda: not shard.ready)
            gate.open()
        assert running.result().isfinite().all()


def replace_pool(old, folder, **options):
    """A new pool behind the same address, as after a Service's switch."""
    old.service.stop(5)
    new = pools.Pool(folder, port=old.service.port, **options)
    old.close()
    return new


def test_a_client_moves_to_a_new_pool_of_the_same_model_without_a_failed_call(model, route):
    with pool(model.folder, 2) as old, Client(old.address, route) as client:
        with traffic(model, client):
            new = replace_pool(old, model.folder, shards=4, tp=2)
        new.close()


def test_a_new_pool_with_other_weights_never_answers(model, other_model, route):
    with pool(model.folder, 1) as old, Client(old.address, route) as client:
        assert_right(model, client)
        old.close()
        # Even the shard's address is the same.
        same = {"port": old.service.port, "shard_port": split(old.endpoints[0])[1]}
        with pool(other_model.folder, 1, **same):
            for _ in range(2):
                with pytest.raises(WrongModel, match="different model"):
                    client.forward(0, *model.batch())


def test_a_failed_pass_ends_the_shard_and_the_other_copy_answers(model):
    fatal = []
    with (
        pool(model.folder, 2, copies=2, on_fatal=fatal.append) as started,
        Client(started.address) as client,
    ):

        def poisoned(layer):
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

        started.shards[0]._store.program = poisoned
        assert_right(model, client)
        eventually(lambda: fatal and not started.shards[0].ready)
        assert "illegal memory access" in str(fatal[0])
