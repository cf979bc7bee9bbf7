"""Fuzzes what parses a peer's bytes: python -m tests.wire.fuzz TARGET -max_total_time=600

TARGET is `shard` (a session's frames), `link` (a shard's answers) or `request` (gRPC's message).
The other arguments are libFuzzer's. Only moeserve's own errors may come out, and a shard must be
left holding nothing.
"""

import socket
import sys
from contextlib import suppress
from pathlib import Path

import atheris
import torch

PARSERS = "shard.session shard.holdings wire.frames wire.tensors router.batch router.link"
with atheris.instrument_imports(include=[f"moeserve.{name}" for name in PARSERS.split()]):
    from moeserve import Error
    from moeserve.bench.service.pool import EchoShard, RandomSource
    from moeserve.bench.shapes import Shape, random_batch
    from moeserve.router.batch import check
    from moeserve.router.dispatch import Target
    from moeserve.router.link import Link
    from moeserve.shard.server import Limits
    from moeserve.spec.scheme import Format, Scheme
    from moeserve.v1 import experts_pb2, frames_pb2
    from moeserve.wire import frames, tensors
    from moeserve.wire.address import listen

SPEC = Shape(4, 2, 8, 128).spec(Scheme(Format.FP8_BLOCK))
LISTENER = listen("127.0.0.1", 0)


def connected(data):
    """A socket whose peer has sent `data` and will send no more."""
    sock = socket.create_connection(LISTENER.getsockname())
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes([1, 0, 0, 0, 0, 0, 0, 0]))
    sock.sendall(data)
    return sock


def shard_target():
    shard = EchoShard(RandomSource(SPEC), range(128), {}, "cpu", limits=Limits(queue_bytes=1 << 20))
    shard._holdings.mark(0, [0, 1, 2], True)
    server = shard._server

    def one(data):
        server._limits = Limits(desks=len(data) % 2)
        with connected(data) as sock:
            sock.shutdown(socket.SHUT_WR)
            server._accept(LISTENER)
            while server.members or server.busy:
                server._step(LISTENER)
        assert not server.open and not shard.stats()["queue_bytes"]

    hello = frames_pb2.Hello(version=1, fingerprint="random", slice_stop=128)
    greeting = frames.small_frame(frames_pb2.KIND_HELLO, hello.SerializeToString())
    seeds = []
    for fp8 in (False, True):
        size = frames.body_of(SPEC, 2, fp8).end
        seeds.append(greeting + frames.forward_head(size, 0, 2, fp8, 1, 0, False) + bytes(size))
    return one, seeds


def link_target():
    def one(data):
        with connected(data) as sock, LISTENER.accept()[0] as ours, suppress(Error, OSError):
            sock.shutdown(socket.SHUT_WR)
            link = Link(Target(0, "", range(128), 0), ours)
            link.expect(memoryview(bytearray(32)), 0)
            while not link.advance(0):
                pass
            assert frames.result_head(32) in data

    working = frames.small_frame(frames_pb2.KIND_WORKING)
    moved = frames.small_frame(frames_pb2.KIND_MOVED, b"moved")
    return one, [working + frames.result_head(32) + bytes(32), moved]


def request_target():
    def one(data):
        with suppress(Error):
            request = frames.parse(experts_pb2.ForwardRequest, data)
            fields = request.hidden, request.topk_ids, request.topk_weights
            batch = check(SPEC, request.layer, *(tensors.decode(t, "t") for t in fields), None)
            assert ((batch.ids >= -1) & (batch.ids < SPEC.experts)).all()
            assert batch.ids.shape == batch.weights.shape == (len(batch.hidden), SPEC.top_k)

    batch = enumerate(random_batch(SPEC, 2), 2)
    return one, [b"".join(part for field, t in batch for part in tensors.encode(t, field))]


if __name__ == "__main__":
    torch.manual_seed(0)
    target, seeds = globals()[f"{sys.argv[1]}_target"]()
    corpus = Path(".tools/fuzz", sys.argv[1])  # kept, so that the next run goes on from it
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
    limits = ["-max_len=2048", "-malloc_limit_mb=64", "-rss_limit_mb=2048", "-timeout=30"]
    atheris.Setup([sys.argv[0], str(corpus), *limits, *sys.argv[2:]], target)
    atheris.Fuzz()
