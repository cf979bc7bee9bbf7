"""The measurements. Each yields rows of plain numbers; times are in µs."""

import os
import subprocess
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from moeserve.bench.service import floors
from moeserve.bench.service.frontend import Frontend, Transport
from moeserve.bench.service.pool import (
    AwakeEchoShard,
    EchoShard,
    ProcessPool,
    RandomSource,
    even_placement,
)
from moeserve.bench.service.worker import Worker
from moeserve.bench.shapes import Shape
from moeserve.errors import InvalidRequest
from moeserve.spec.model import ModelSpec
from moeserve.spec.scheme import Format, Scheme
from moeserve.wire.credentials import Credentials

Row = dict[str, Any]

DIRECT: tuple[Transport, ...] = ("tcp", "shared")
DECODE_TOKENS = 32
ATTENTION = 75e-6  # seconds between a frontend's calls
WIDE = Shape(256, 8, 7168, 2048)  # DeepSeek-V3


@dataclass(frozen=True)
class Bench:
    address: str
    credentials: Credentials
    spec: ModelSpec
    device: str  # here; where the bare copies run
    seconds: float  # of each measurement
    own: ProcessPool | None  # None for a running service
    kernels: dict[int, Row]  # by token count; empty for a running service

    def frontend(self, tokens: int, transport: Transport) -> Frontend:
        return Frontend(self.address, self.credentials, tokens, transport)


def _spread(samples: list[float], prefix: str = "") -> Row:
    median, p99 = np.percentile(samples, [50, 99])
    return {f"{prefix}us": median, f"{prefix}p99_us": p99}


def latency(bench: Bench, sizes: list[int]) -> Iterator[Row]:
    """A lone frontend, beside a bare socket, bare copies and a bare gRPC stream."""
    seconds = bench.seconds
    with Worker() as caller, Worker() as echo, Worker() as device:
        grpc_port = echo.run(floors.serve_grpc_echo)
        for tokens in sizes:
            size = tokens * bench.spec.hidden * 2
            port = echo.run(floors.serve_socket_echo, size)
            bare = caller.run(floors.socket_echo_us, port, size, seconds / 2)
            bare += device.run(floors.copies_us, size, bench.device, seconds / 10)
            rows: dict[Transport, Row] = {}
            for transport in (*DIRECT, "grpc"):
                samples = caller.run(bench.frontend(tokens, transport).alone, seconds)
                row = rows[transport] = {
                    "case": "latency",
                    "transport": transport,
                    "tokens": tokens,
                }
                row |= _spread(samples)
                if transport == "grpc":  # the router reaches a shard on its machine this way too
                    direct = rows["shared"]["us"]
                    echo_us, held_us = (
                        caller.run(floors.grpc_echo_us, port, size, seconds / 2)
                        for port in (grpc_port, echo.run(floors.serve_grpc_echo, direct))
                    )
                    row |= {"echo_us": echo_us, "extra_over_echo": (row["us"] - direct) / echo_us}
                    row |= {"held_echo_us": held_us, "held_over_echo": (held_us - direct) / echo_us}
                else:
                    row["bare_us"] = bare
                    if bench.kernels:
                        row["kernels_us"] = bench.kernels[tokens]["us"]
                        row["added_over_bare"] = (row["us"] - row["kernels_us"]) / bare
                yield row


def _together(frontends: list[tuple[Frontend, float]], seconds: float) -> list[list[float]]:
    """The samples of each (frontend, pause), over one window of time."""
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker()) for _ in frontends]
        start = time.time() + 0.3 + seconds / 2
        runs = [
            worker.start(frontend.among_others, start, seconds, pause)
            for worker, (frontend, pause) in zip(workers, frontends, strict=True)
        ]
        return [run.result() for run in runs]


def pooling(bench: Bench, counts: list[int]) -> Iterator[Row]:
    """Free-running frontends. Rates are tokens through one layer, per second."""
    for transport, count in product(DIRECT, counts):
        before = bench.own and bench.own.stats()
        samples = _together(
            [(bench.frontend(DECODE_TOKENS, transport), ATTENTION)] * count, bench.seconds
        )
        calls = [len(each) for each in samples]
        rate = sum(calls) * DECODE_TOKENS / bench.seconds
        row: Row = {
            "case": "pooling",
            "transport": transport,
            "frontends": count,
            "tokens_per_s": rate,
        }
        row |= _spread([sample for each in samples for sample in each])
        row["slowest_over_mean"] = min(calls) / np.mean(calls)
        if before and bench.own:
            change = {key: value - before[key] for key, value in bench.own.stats().items()}
            row["requests_per_pass"] = change["requests"] / change["passes"]
            row["pass_us"] = change["compute_seconds"] / change["passes"] * 1e6
        if "peer_us" in bench.kernels.get(DECODE_TOKENS, ()):
            for name, tokens in (("apart", DECODE_TOKENS), ("pooled", count * DECODE_TOKENS)):
                row[f"vllm_{name}_tokens_per_s"] = tokens / bench.kernels[tokens]["peer_us"] * 1e6
            row["over_vllm_apart"] = rate / row["vllm_apart_tokens_per_s"]
        yield row


def prefill(bench: Bench, tokens: int) -> Iterator[Row]:
    """One frontend decodes while another sends large batches without a pause."""
    for transport, decoded in product(DIRECT, (1, DECODE_TOKENS)):
        decoder = bench.frontend(decoded, transport), ATTENTION
        (alone,) = _together([decoder], bench.seconds / 2)
        beside, prefills = _together(
            [decoder, (bench.frontend(tokens, transport), 0.0)], bench.seconds
        )
        row: Row = {
            "case": "prefill",
            "transport": transport,
            "tokens": decoded,
            "alone_us": np.median(alone),
        }
        row |= _spread(beside, "beside_")
        row["p99_over_alone"] = row["beside_p99_us"] / row["alone_us"]
        yield row | {"prefill_tokens": tokens, "prefill_us": np.median(prefills)}


def _wire_us(
    spec: ModelSpec,
    shards: int,
    calls: Iterable[tuple[int, Transport]],
    credentials: Credentials,
    seconds: float,
) -> list[float]:
    placement = even_placement(spec, shards)
    kind = AwakeEchoShard if shards < (os.cpu_count() or 1) else EchoShard
    with (
        ProcessPool(RandomSource(spec), placement, "cpu", credentials, kind) as pool,
        Worker() as caller,
    ):
        frontends = [Frontend(pool.address, credentials, *call) for call in calls]
        return [float(np.median(caller.run(each.alone, seconds))) for each in frontends]


def fanout(spec: ModelSpec, shards: int, seconds: float) -> Iterator[Row]:
    """Shards that answer at once, so that only dispatch, sockets and combine are left."""
    calls = [(DECODE_TOKENS, transport) for transport in DIRECT]
    times = (_wire_us(spec, count, calls, Credentials(), seconds) for count in (1, shards))
    for transport, one, many in zip(DIRECT, *times, strict=True):
        row: Row = {"case": "fanout", "transport": transport, "shards": shards}
        yield row | {"us": many, "one_shard_us": one, "over_one_shard": many / one}


def wire(shards: int, sizes: list[int], seconds: float) -> Iterator[Row]:
    """The same at DeepSeek-V3's shape, over TCP, with and without TLS."""
    spec = WIDE.spec(Scheme(Format.FP8_BLOCK))
    calls: list[tuple[int, Transport]] = [(tokens, "tcp") for tokens in sizes]
    plain = _wire_us(spec, shards, calls, Credentials(), seconds)
    with TemporaryDirectory(prefix="moeserve-") as folder:
        secure = _wire_us(spec, shards, calls, _self_signed(Path(folder)), seconds)
    for tokens, us, tls_us in zip(sizes, plain, secure, strict=True):
        row: Row = {"case": "wire", "hidden": spec.hidden, "shards": shards, "tokens": tokens}
        yield row | {"us": us, "tls_us": tls_us}


def _self_signed(folder: Path) -> Credentials:
    cert, key = str(folder / "cert.pem"), str(folder / "key.pem")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=bench -addext".split()  # noqa: SIM905
    command += ["subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    try:
        subprocess.run(command, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise InvalidRequest(f"the wire case makes a certificate with openssl: {error}") from None
    return Credentials(cert=cert, key=key, ca=cert)
