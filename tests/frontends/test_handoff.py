"""The relay with this process standing in for the GPU, and the whole hand-off on a real one."""

import os
import signal
import subprocess
import sys

import pytest
import torch

import moeserve
from moeserve.bench.service.pool import ProcessPool, even_placement
from moeserve.checkpoint.source import Checkpoint
from moeserve.frontends.handoff.mailbox import FAILED, LAYER, REPLY, REQUEST, TOKENS, Capacity
from moeserve.frontends.handoff.relay import Relay
from moeserve.frontends.target import Target
from moeserve.kernels.reference import relative_error
from tests import synthetic
from tests.pools import eventually, pool

CAPACITY = Capacity(tokens=300, hidden=256, top_k=2)


@pytest.fixture
def served(tmp_path):
    model = synthetic.write(tmp_path)
    with pool(model.folder) as service:
        yield model, service, Target(service.address, service.source.fingerprint)


def post(mailbox, layer, batch):
    for mine, theirs in zip(batch, mailbox.rows(len(batch[0])), strict=False):
        theirs.copy_(mine)
    words = mailbox.words
    words[LAYER], words[TOKENS], words[REPLY], words[REQUEST] = layer, len(batch[0]), 0, 1


def test_the_relay_answers_and_waits_out_a_shards_restart(served):
    model, service, target = served
    relay = Relay(target, CAPACITY)
    relay.process.send_signal(signal.SIGINT)  # as on Ctrl-C, while the frontend still drains
    for layer, tokens in [(0, 300), (1, 1), (0, 16)]:
        batch = model.batch(tokens, seed=tokens)
        if tokens == 16:
            service.shards[0].stop(0)
        post(relay.mailbox, layer, batch)
        if tokens == 16:
            eventually(lambda: not relay.mailbox.words[REQUEST])
            assert not relay.mailbox.words[REPLY]
            service.start_shard(0)
        eventually(lambda: relay.mailbox.words[REPLY])
        assert relative_error(relay.mailbox.out[:tokens], model.reference(layer, *batch)) < 0.06
    assert not relay.mailbox.words[FAILED]

    relay.process.kill()
    eventually(lambda: relay.mailbox.words[FAILED])
    assert "relay process ended" in relay.failure


def test_a_lasting_outage_releases_the_wait_as_a_failure(served):
    model, service, target = served
    relay = Relay(Target(target.address, target.fingerprint, timeout=2), CAPACITY)
    service.shards[1].stop(0)
    post(relay.mailbox, 0, model.batch())
    eventually(lambda: relay.mailbox.words[FAILED] and relay.failure)
    assert not relay.mailbox.words[REPLY]
    assert "shard 1" in relay.failure


def test_the_relay_ends_with_its_frontend(served):
    relay = Relay(served[2], CAPACITY)
    relay.process.stdin.close()
    eventually(lambda: relay.process.poll() is not None)


def test_a_relay_that_cannot_connect_says_why(served):
    with pytest.raises(moeserve.Unavailable, match="different model"):
        Relay(Target(served[2].address, "0" * 32), CAPACITY)


def run_python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


COPIES = """
import os, sys, torch
from moeserve.frontends.handoff import kernels, mailbox as box

if compiling := "TRITON_INTERPRET" not in os.environ:
    from tests.kernels.offline import compile_for
    compiled = compile_for(90)
mailbox = box.Mailbox(os.memfd_create("test"), box.Capacity(8, 160, 3))
hidden, weights = torch.randn(7, 160).bfloat16().half(), torch.rand(3, 7).T
ids, padding = torch.randint(8, (7, 3)), torch.arange(7) > 4
out, mine = torch.zeros_like(hidden), slice(1, None, 2)
mailbox.words[box.REPLY] = 1
kernels.post(mailbox, 5, hidden[mine], ids[mine], weights[mine], padding[mine])
mailbox.out.copy_(mailbox.hidden)
kernels.collect(mailbox, out[mine])
if compiling:
    assert ["__assertfail" in kernel.asm["ptx"] for kernel in compiled.values()] == [False, True]
    sys.exit()
assert [mailbox.words[word] for word in (box.LAYER, box.TOKENS, box.REPLY)] == [5, 3, 0]
assert mailbox.ids[:3].tolist() == [*ids[[1, 3]].tolist(), [-1] * 3]
assert mailbox.weights[:3].equal(weights[mine])
assert out[mine].equal(hidden[mine]) and not out[::2].any()
"""


@pytest.mark.slow
@pytest.mark.parametrize("mode", [{"TRITON_INTERPRET": "1"}, {}], ids=["interpreted", "sm_90"])
def test_the_kernels_copy_a_ranks_rows_and_blank_its_padding(mode):
    result = run_python(COPIES, **mode)
    assert result.returncode == 0, result.stderr


@pytest.mark.gpu
def test_a_cuda_graph_calls_the_pool_on_every_replay(tmp_path, request):
    from moeserve.frontends.handoff.stream import StreamExchange

    # In other processes: this one holds its GIL in CUDA calls that wait for the pool's answer.
    model = synthetic.write(tmp_path)
    checkpoint = Checkpoint.open(model.folder)
    service = ProcessPool(checkpoint, even_placement(checkpoint.spec, shards=2))
    request.addfinalizer(service.close)
    exchange = StreamExchange(Target(service.address, checkpoint.fingerprint), CAPACITY)
    inputs = [x.cuda() for x in model.batch(300)]
    padding, outs = torch.arange(300).cuda() >= 290, torch.empty(2, 300, 256).bfloat16().cuda()

    def both_layers():
        for layer, out in enumerate(outs):
            exchange.send(layer, *inputs, padding)
            exchange.receive(out)

    both_layers()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        both_layers()
    for seed in range(10):
        batch = model.batch(300, seed)
        for static, fresh in zip(inputs, batch, strict=True):
            static.copy_(fresh)
        graph.replay() if seed % 3 else both_layers()
        for layer, out in enumerate(outs.cpu()):
            assert relative_error(out[:290], model.reference(layer, *batch)[:290]) < 0.06
            assert not out[290:].any()
    exchange.close()


FAILING = """
import sys, torch
from moeserve.frontends.handoff.mailbox import Capacity
from moeserve.frontends.handoff.stream import StreamExchange
from moeserve.frontends.target import Target

exchange = StreamExchange(Target(*sys.argv[1:]), Capacity(4, 256, 2))
hidden, weights = torch.randn(4, 256).bfloat16().cuda(), torch.rand(4, 2).cuda()
ids = torch.tensor([[0, 1]] * 4).cuda()
exchange.send(0, hidden, ids, weights, None)
exchange.receive(hidden)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    for layer in (0, 7, 1):
        exchange.send(layer, hidden, ids, weights, None)
        exchange.receive(hidden)
graph.replay()
print("computed", hidden.sum().item())
"""


@pytest.mark.gpu
def test_an_error_inside_a_graph_stops_the_device_before_any_result_leaves_it(served):
    result = run_python(FAILING, served[2].address, served[2].fingerprint)
    assert "moeserve: layer 7" in result.stderr
    assert "device-side assert" in result.stderr
    assert "computed" not in result.stdout
