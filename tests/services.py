"""Real services on one shared Ray cluster, and traffic that checks every reply."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path

import psutil
import pytest

import moeserve
from moeserve.bench.chaos_faults import is_well
from moeserve.bench.chaos_traffic import Log, call_until, make_cases
from moeserve.checkpoint.source import Checkpoint
from moeserve.kernels.reference import relative_error

CONTRACT = 0.06  # relative error with 8-bit activations
# Outages are kept short unless this is set; then they last past Ray's own timeouts.
LONG = bool(os.environ.get("MOESERVE_LONG_OUTAGES"))


@pytest.fixture(scope="module")
def ray_cluster():
    """An embedded Ray, which every `moeserve.serve` in the module then uses."""
    from moeserve.cluster.runtime import connected

    with connected(None):
        yield


def wait_for(condition, seconds=120):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} stayed false for {seconds} s"
        time.sleep(0.05)
    return value


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def check_answers(address, model, **options):
    """Every layer of a synthetic model meets the accuracy contract."""
    with moeserve.Client(address, **options) as client:
        for layer in model.weights:
            batch = model.batch(64, seed=layer)
            answer = client.forward(layer, *batch)
            assert relative_error(answer, model.reference(layer, *batch)) < CONTRACT


@cache
def cases_for(folder):
    return make_cases(folder, seed=0)


@contextmanager
def traffic(address, folder, **options):
    """A client on each route; no call may fail or be wrong. Yields a wait for more calls."""
    cases, stop, logs = cases_for(folder), threading.Event(), [Log(), Log()]

    def flows(calls=20):
        goals = [len(log.starts) + calls for log in logs]
        wait_for(lambda: all(len(log.starts) >= n for log, n in zip(logs, goals, strict=True)))

    with ExitStack() as stack:
        clients = [
            stack.enter_context(moeserve.Client(address, route=route, **{"timeout": 120} | options))
            for route in ("direct", "router")
        ]
        threads = stack.enter_context(ThreadPoolExecutor(2))
        stack.callback(stop.set)
        callers = [
            threads.submit(call_until, stop.is_set, client, lambda: cases, 0.01, log)
            for client, log in zip(clients, logs, strict=True)
        ]
        flows()
        yield flows
        flows()
    for caller, log in zip(callers, logs, strict=True):
        caller.result()
        assert (log.wrong, log.failures) == (0, []), f"{log.wrong} wrong; failed: {log.failures}"


def wait_until_well(service, without=None):
    """All shards and the controller are ready, and the process `without` is none of them."""
    return wait_for(lambda: is_well(status := service.status(), without) and status)


@dataclass(frozen=True)
class GatedCheckpoint(Checkpoint):
    """Reading layer 1 waits while `gates` has a file `hold`, fails while it has `fail`, and
    ends the process while it has `crash`."""

    gates: Path = Path()

    @classmethod
    def around(cls, checkpoint, gates):
        return cls(**{f.name: getattr(checkpoint, f.name) for f in fields(checkpoint)}, gates=gates)

    def read(self, layer, *args, **options):
        while layer == 1 and (self.gates / "hold").exists():
            (self.gates / "waiting").touch()
            time.sleep(0.05)
        if layer == 1 and (self.gates / "fail").exists():
            raise moeserve.CheckpointError("the disk has gone")
        if layer == 1 and (self.gates / "crash").exists():
            os._exit(1)
        return super().read(layer, *args, **options)
