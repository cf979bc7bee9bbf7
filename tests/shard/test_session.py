"""A shard's socket, given frames by hand: wrong ones, half ones, and too many."""

import mmap
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
import torch

from moeserve import Client, InvalidRequest, Unavailable
from moeserve.checkpoint.source import Checkpoint
from moeserve.kernels.reference import relative_error
from moeserve.shard.server import Limits
from moeserve.v1 import frames_pb2 as pb
from moeserve.wire import frames
from moeserve.wire.address import split
from moeserve.wire.tensors import flat
from moeserve.wire.window import Offer, Window, call_back, map_over
from tests import pools
from tests.pools import Gate, assert_right, eventually, pool

model = pools.model


class Caller:
    """Written from frames.proto alone."""

    def __init__(self, started):
        self._started = started
        self.socket = socket.create_connection(split(started.endpoints[0]), 30)
        self._file = self.socket.makefile("rb")

    def greet(self, **changes):
        fields = {"version": 1, "fingerprint": self._started.source.fingerprint, "slice_stop": 256}
        body = pb.Hello(**fields | changes).SerializeToString()
        self.socket.sendall(frames.small_frame(pb.KIND_HELLO, body))
        return self.answer()

    def answer(self):
        while head := self._file.read(64):
            header = pb.Header.FromString(head[1 : 1 + head[0]])
            if header.kind != pb.KIND_WORKING:
                return header.kind, self._file.read(header.size)
        return None, b""

    def result(self):
        return torch.frombuffer(bytearray(self.answer()[1]), dtype=torch.bfloat16).view(-1, 256)

    def close(self):
        self._file.close()
        self.socket.close()


def forward(batch, **changes):
    hidden, ids, weights = batch
    routing = flat(weights).tobytes() + flat(ids.short()).tobytes()
    body = routing + bytes(-len(routing) % 128) + flat(hidden).tobytes()
    fields = {"kind": pb.KIND_FORWARD, "size": len(body), "tokens": len(ids)}
    return frames.pack(pb.Header(**fields | changes)) + body


@pytest.fixture
def start(model):
    with ExitStack() as stack:

        def start(shards=1, **limits):
            started = stack.enter_context(pool(model.folder, shards, limits=Limits(**limits)))

            def call(greet=True):
                stack.callback((caller := Caller(started)).close)
                assert not greet or caller.greet()[0] == pb.KIND_OK
                return caller

            return started, call

        yield start


@pytest.mark.parametrize("desks", [0, 1])
def test_a_frame_that_arrives_in_pieces_gets_the_clients_result(model, start, desks):
    started, call = start(desks=desks)
    caller, frame = call(), forward(model.batch())
    caller.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for at in range(0, len(frame), 37):
        caller.socket.sendall(frame[at : at + 37])
    with Client(started.address) as client:
        assert caller.answer() == (pb.KIND_OK, flat(client.forward(0, *model.batch())).tobytes())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"size": (1 << 32) - 1}, "claims 4294967295 bytes"),
        ({"size": 8}, "claims 8 bytes"),
        ({"tokens": 1 << 31}, "1 to 512 tokens"),
        ({"tokens": 0}, "1 to 512 tokens"),
        ({"layer": 2}, "layer 2"),
        ({"kind": pb.KIND_HELLO}, "FORWARD"),
        ({"address": 4096}, "no NIXL agent"),
        ({"shared": True}, "no window"),
    ],
)
def test_an_inconsistent_head_is_refused_before_its_body_is_sent(model, start, changes, message):
    started, call = start()
    caller = call()
    caller.socket.sendall(forward(model.batch(), **changes)[:64])
    kind, text = caller.answer()
    assert kind == pb.KIND_INVALID and message in text.decode()
    assert caller.answer()[0] is None
    assert started.shards[0].stats()["queue_bytes"] == 0


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({"version": 2}, pb.KIND_INVALID),
        ({"fingerprint": "other"}, pb.KIND_WRONG_MODEL),
        ({"slice_stop": 128}, pb.KIND_MOVED),
        ({"nixl_agent": b"x"}, pb.KIND_INVALID),
    ],
)
def test_a_greeting_that_does_not_match_the_shard_is_refused(start, changes, kind):
    assert start()[1](greet=False).greet(**changes)[0] == kind


def test_nothing_is_read_or_reserved_for_a_peer_that_has_not_greeted(model, start):
    _, call = start()
    huge_hello = frames.pack(pb.Header(kind=pb.KIND_HELLO, size=1 << 31))
    for opening in (forward(model.batch())[:64], huge_hello, b"GET / HTTP/1.1\r\n" * 4):
        caller = call(greet=False)
        caller.socket.sendall(opening)
        assert caller.answer()[0] == pb.KIND_INVALID


def test_ids_that_the_shard_lacks_are_never_skipped(model, start):
    started, call = start(shards=2)
    caller, (hidden, ids, weights) = call(), model.batch()
    kinds = {1: pb.KIND_MOVED, 8: pb.KIND_INVALID, -2: pb.KIND_INVALID, 2: pb.KIND_OK}
    for expert, kind in kinds.items():
        caller.socket.sendall(forward((hidden, torch.full_like(ids, expert), weights)))
        assert caller.answer()[0] == kind
    eventually(lambda: started.shards[0].stats()["passes"] == 1)


def test_half_a_frame_and_an_unread_reply_hold_up_no_one_and_are_dropped(model, start):
    started, call = start(stall=0.5, greeting=0.5)
    silent, half, deaf = call(greet=False), call(), call()
    half.socket.sendall(forward(model.batch())[:100])
    for session in started.shards[0]._server.members:
        session.connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    deaf.socket.sendall(forward(model.batch(512)))
    with Client(started.address) as client:
        assert_right(model, client)
    assert silent.answer()[0] is None and half.answer()[0] is None
    idle = {"queue_bytes": 0, "connections": 0}.items()
    eventually(lambda: idle <= started.shards[0].stats().items())


def test_a_reply_that_is_read_late_is_untouched_by_others_even_once_the_shard_has_gone(
    model, start
):
    started, call = start()
    late, other, batch = call(), call(), model.batch(70)
    late.socket.sendall(forward(batch))
    eventually(lambda: started.shards[0].stats()["requests"] == 1)
    for seed in (1, 2):
        other.socket.sendall(forward(model.batch(255, seed)))
        y = other.result()
        assert relative_error(y, model.reference(0, *model.batch(255, seed))) < 0.06
    started.shards[0].stop()
    eventually(lambda: not started.shards[0]._server._desks)
    y = late.result()
    assert relative_error(y, model.reference(0, *batch)) < 0.06


def test_a_full_queue_refuses_at_once_and_the_client_backs_off(model, start):
    started, call = start(queue_bytes=320 << 10)
    gate, first, second = Gate(started.shards[0]), call(), call()
    first.socket.sendall(forward(model.batch(512)))
    assert gate.entered.wait(30)
    second.socket.sendall(forward(model.batch(512)))
    kind, text = second.answer()
    assert kind == pb.KIND_OVERLOADED and b"327680 bytes" in text
    with Client(started.address, shared_memory=False) as client:
        with pytest.raises(Unavailable, match="queue is full"):
            client.forward(0, *model.batch(512), timeout=0.3)
        gate.open()
        assert first.answer()[0] == pb.KIND_OK
        assert_right(model, client, tokens=2000)
    second.socket.sendall(forward(model.batch()))
    assert second.answer()[0] == pb.KIND_OK


def test_connections_are_limited_and_silent_strangers_cannot_use_them_up(start):
    _, call = start(connections=2, strangers=3)
    strangers = [call(greet=False) for _ in range(6)]
    members = [call(), call()]
    assert strangers[0].answer()[0] is None
    kind, text = call(greet=False).greet()
    assert kind == pb.KIND_OVERLOADED and b"limit of 2 connections" in text
    members[0].close()
    eventually(lambda: call(greet=False).greet()[0] == pb.KIND_OK)


def test_queued_requests_for_one_layer_share_a_pass_and_a_cancelled_one_is_left_out(model, start):
    started, call = start()
    gate, callers = Gate(shard := started.shards[0]), [call() for _ in range(5)]
    batches = [model.batch(3 + seed, seed) for seed in range(5)]
    batches[2][0][:] = torch.nan
    for number, (caller, batch) in enumerate(zip(callers, batches, strict=True)):
        caller.socket.sendall(forward(batch, caller=number))
        assert gate.entered.wait(30)
    eventually(lambda: shard.stats()["queued"] == 4)
    callers[0].close()  # running
    callers[1].close()  # queued
    eventually(lambda: shard.stats()["queued"] == 3)
    gate.open()
    for caller, batch in zip(callers[3:], batches[3:], strict=True):
        y = caller.result()
        assert relative_error(y, model.reference(0, *batch)) < 0.07
    done = {"passes": 2, "requests": 4, "queue_bytes": 0}.items()
    eventually(lambda: done <= shard.stats().items())


@pytest.mark.parametrize("cancel", [False, True])
def test_a_prefill_beside_decoding_takes_its_experts_in_halves(model, start, cancel):
    started, call = start()
    shard, decoder, caller, batch = started.shards[0], call(), call(), model.batch(300)
    shard._server.scheduler._bulk_pass = 1e6
    gate = Gate(shard)
    decoder.socket.sendall(forward(model.batch(), caller=1))
    assert gate.entered.wait(30)
    caller.socket.sendall(forward(batch))
    eventually(lambda: shard.stats()["queued"] == 1)
    gate.step()  # to the first half of the experts
    if cancel:
        caller.close()
        eventually(lambda: shard.stats()["connections"] == 1)
    gate.open()
    if not cancel:
        y = caller.result()
        assert relative_error(y, model.reference(0, *batch)) < 0.06
    done = {"passes": 4 - cancel, "requests": 2, "queued": 0, "in_flight": 0, "queue_bytes": 0}
    eventually(lambda: done.items() <= shard.stats().items())


def test_a_drop_waits_for_the_requests_that_were_accepted_before_it(model, start):
    started, call = start()
    gate, callers = Gate(shard := started.shards[0]), [call(), call(), call()]
    for layer, caller in enumerate(callers[:2]):
        caller.socket.sendall(forward(model.batch(), layer=layer))
    eventually(lambda: shard.stats()["in_flight"] == 2)
    with ThreadPoolExecutor(1) as thread:
        dropping = thread.submit(shard.drop, dict.fromkeys((0, 1), range(8)))
        eventually(lambda: not shard.experts()[1])
        callers[2].socket.sendall(forward(model.batch()))
        assert callers[2].answer()[0] == pb.KIND_MOVED and not dropping.done()
        gate.open()
    for layer, caller in enumerate(callers[:2]):
        y = caller.result()
        assert relative_error(y, model.reference(layer, *model.batch())) < 0.06


def test_an_add_that_fails_halfway_changes_nothing(start, monkeypatch):
    shard, read = start(shards=2)[0].shards[0], Checkpoint.read
    before = shard.experts(), shard.stats()["weight_bytes"]
    monkeypatch.setattr(Checkpoint, "read", lambda self, n, *rest: read(self, 9 * n, *rest))
    with pytest.raises(InvalidRequest, match="layer 9"):
        shard.add({0: [1], 1: [1]})
    assert (shard.experts(), shard.stats()["weight_bytes"]) == before


def test_another_user_can_take_neither_end_of_a_windows_socket(monkeypatch):
    hello, me = pb.Hello(), os.geteuid()
    with (
        closing(Offer(4096, hello)) as offer,
        call_back(hello) as stranger,
        call_back(hello) as shard,
    ):
        monkeypatch.setattr(os, "geteuid", iter([me + 1, me, me + 1]).__next__)
        with offer.accept() as accepted:
            accepted.send(b"x")
            assert (stranger.recv(1), shard.recv(1)) == (b"", b"x")
        assert call_back(hello) is None
        monkeypatch.undo()


def test_a_window_is_opened_only_under_its_own_name_and_is_freed_with_its_connection(model, start):
    hello = pb.Hello()
    memory = memoryview(mmap.mmap(-1, mmap.PAGESIZE))
    with closing(Offer(len(memory), hello)) as offer:
        offer.map(memory)
        memory[7] = 9
        window = Window.open(hello, pinned=False)
        assert window.memory[7] == 9
        map_over(memory)
        window.memory[8] = 9  # as a shard might that was given up on
        assert not any(memory)
        for fd, name in ((hello.window_fd, "guess"), (1, hello.window_name)):
            wrong = pb.Hello(window_pid=hello.window_pid, window_fd=fd, window_name=name)
            with pytest.raises(OSError, match="not the caller's window"):
                Window.open(wrong, pinned=False)

    started, _ = start(windows=1)
    windows = started.shards[0]._server._windows
    with Client(started.address) as first, Client(started.address) as past_the_limit:
        assert_right(model, first)
        assert_right(model, past_the_limit)
        assert len(windows) == 1
        members = started.shards[0]._server.members
        assert {each.connection.socket.family for each in members} == {
            socket.AF_UNIX,
            socket.AF_INET,
        }
    eventually(lambda: not windows)
