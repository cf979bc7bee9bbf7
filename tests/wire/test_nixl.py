"""NIXL over TCP on loopback. The same code moves GPU memory where there is some."""

import os
import signal

import pytest
import torch

from moeserve import Client, InvalidRequest
from moeserve.bench.service.pool import ProcessPool
from moeserve.checkpoint.source import Checkpoint
from moeserve.kernels.reference import relative_error
from moeserve.wire.credentials import Credentials
from moeserve.wire.nixl import Nixl
from tests import pools
from tests.pools import eventually, pool, round_robin, traffic

model = pools.model
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 2])
def test_nixl_gives_the_sockets_result_and_frees_its_memory(model, shards):
    with (
        pool(model.folder, shards, device=DEVICE, nixl=True) as started,
        Client(started.address, nixl=True) as client,
        Client(started.address) as plain,
    ):
        for tokens in (1, 16, 64, 1500):
            batch = [tensor.to(DEVICE) for tensor in model.batch(tokens)]
            assert relative_error(client.forward(1, *batch), plain.forward(1, *batch)) < 0.01
        arenas = [shard._server.nixl.arena for shard in started.shards.values()]
        eventually(lambda: not any(arena.used for arena in [client._path._nixl.arena, *arenas]))


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_shard_fails_no_call_through_nixl(model, fault):
    source = Checkpoint.open(model.folder)
    with (
        ProcessPool(source, round_robin(source.spec, 2, copies=2), nixl=True) as started,
        Client(started.address, nixl=True) as client,
        traffic(model, client, threads=2),
    ):
        os.kill(started.shards[0].pid, fault)


@pytest.mark.slow
def test_nixl_is_never_silently_replaced_by_sockets(model):
    with pool(model.folder, 1) as started, pytest.raises(InvalidRequest, match="--nixl"):
        Client(started.address, nixl=True)


def test_nixl_bypasses_tls_and_leaves_loopback_only_when_told_to():
    for credentials, loopback in ((Credentials(ca="ca.pem"), True), (Credentials("t"), False)):
        with pytest.raises(InvalidRequest, match="--insecure"):
            Nixl(torch.device("cpu"), credentials, loopback)
