"""What two processes pay for taking turns on one GPU."""

import statistics
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import torch

from moeserve.bench.service.floors import sample_us
from moeserve.bench.service.worker import Worker


def _touch(device: str) -> Callable[[], None]:
    counter = torch.zeros(1, device=device)

    def touch() -> None:
        counter.add_(1)
        torch.get_device_module(device).synchronize()

    return touch


def _answer(connection: Connection, device: str) -> None:
    touch = _touch(device)
    while message := connection.recv_bytes():
        if message == b"touch":
            touch()
        connection.send_bytes(message)


def turn_us(worker: Worker, device: str, seconds: float) -> float:
    """Two tiny kernels and a message: with one kernel in each process, less with both in one."""

    def cycle(own: int, message: bytes) -> float:
        def run() -> None:
            for _ in range(own):
                touch()
            ours.send_bytes(message)
            ours.recv_bytes()

        return statistics.median(sample_us(run, seconds))

    ours, theirs = Pipe()
    answering, touch = worker.start(_answer, theirs, device), _touch(device)
    cost = cycle(1, b"touch") - cycle(2, b"idle")
    ours.send_bytes(b"")
    answering.result()
    return cost
