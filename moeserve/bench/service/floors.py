"""What the same bytes cost without moeserve, and what the kernels cost without a service."""

import queue
import socket
import statistics
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

import grpc
import torch

from moeserve.bench.kernels import run
from moeserve.spec.scheme import Format, Scheme
from moeserve.wire.channel import SERVER_OPTIONS, open_channel
from moeserve.wire.credentials import Credentials

_LOOPBACK = "127.0.0.1"
_servers: list[grpc.Server] = []  # one that is collected stops


def sample_us(call: Callable[[], object], seconds: float) -> list[float]:
    """The times of back-to-back calls, after a warm-up of a fifth as long."""
    for span in (seconds / 5, seconds):
        samples: list[float] = []
        now = perf_counter()
        end = now + span
        while now < end or len(samples) < 3:
            call()
            before, now = now, perf_counter()
            samples.append((now - before) * 1e6)
    return samples


def spin_until(due: float) -> None:
    """A sleep would overshoot."""
    while perf_counter() < due:
        pass


def _fill(sock: socket.socket, buffer: memoryview) -> bool:
    done = 0
    while done < len(buffer) and (count := sock.recv_into(buffer[done:])):
        done += count
    return done == len(buffer)


def serve_socket_echo(size: int) -> int:
    def echo() -> None:
        with listener, listener.accept()[0] as sock:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            buffer = memoryview(bytearray(size))
            while _fill(sock, buffer):
                sock.sendall(buffer)

    listener = socket.create_server((_LOOPBACK, 0))
    threading.Thread(target=echo, daemon=True).start()
    return listener.getsockname()[1]


def socket_echo_us(port: int, size: int, seconds: float) -> float:
    def exchange() -> None:
        sock.sendall(sent)
        _fill(sock, received)

    sent, received = b"\1" * size, memoryview(bytearray(size))
    with socket.create_connection((_LOOPBACK, port)) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return statistics.median(sample_us(exchange, seconds))


def serve_grpc_echo(hold_us: float = 0.0) -> int:
    """Holding each message for a shard's time makes it a router that costs nothing."""

    def echo(messages: Iterator[bytes], context: object) -> Iterator[bytes]:
        for message in messages:
            spin_until(perf_counter() + hold_us / 1e6)
            yield message

    methods = {"Echo": grpc.stream_stream_rpc_method_handler(echo)}
    handlers = [grpc.method_handlers_generic_handler("Bare", methods)]
    _servers.append(server := grpc.server(ThreadPoolExecutor(2), handlers, options=SERVER_OPTIONS))
    port = server.add_insecure_port(f"{_LOOPBACK}:0")
    server.start()
    return port


def grpc_echo_us(port: int, size: int, seconds: float) -> float:
    def exchange() -> None:
        requests.put(message)
        next(replies)

    message, requests = b"\1" * size, queue.SimpleQueue[bytes | None]()
    with open_channel(f"{_LOOPBACK}:{port}", Credentials()) as channel:
        replies = channel.stream_stream("/Bare/Echo")(iter(requests.get, None))
        try:
            return statistics.median(sample_us(exchange, seconds))
        finally:
            requests.put(None)


def copies_us(size: int, device: str, seconds: float) -> float:
    """From pinned memory to the GPU and back."""
    if device == "cpu":
        return 0.0

    def there_and_back() -> None:
        there.copy_(host, non_blocking=True)
        host.copy_(there, non_blocking=True)
        stream.synchronize()

    host = torch.ones(size, dtype=torch.uint8).pin_memory()
    there, stream = host.to(device), torch.cuda.current_stream()
    return statistics.median(sample_us(there_and_back, seconds))


def kernels(shape: str, counts: list[int], backends: list[str]) -> dict[int, dict[str, Any]]:
    """The rows of `bench kernels`, by token count."""
    rows = run(shape, Scheme(Format.FP8_BLOCK), counts, 0.0, backends)
    return {row["tokens"]: row for row in rows}
