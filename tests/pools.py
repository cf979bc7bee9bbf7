"""Shards and a router in this process, without Ray: a whole pool in a few milliseconds."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest

from moeserve.checkpoint.source import Checkpoint
from moeserve.kernels.reference import relative_error
from moeserve.router.service import RouterService
from moeserve.shard.shard import Shard
from moeserve.spec.placement import Placement, ShardPlan, split_rows
from moeserve.spec.scheme import Layout
from moeserve.wire.credentials import Credentials
from moeserve.wire.topology import Topology
from tests import synthetic


def round_robin(spec, shards, tp=1, copies=1):
    groups = shards // tp
    plans = []
    for shard in range(shards):
        held = tuple(e for e in range(spec.experts) if (shard // tp - e) % groups < copies)
        plans.append(ShardPlan(shard, shard % tp, dict.fromkeys(spec.layers, held)))
    return Placement(split_rows(spec.intermediate, tp), tuple(plans))


class Pool:
    """`source` is a checkpoint's folder, or anything that a `Shard` reads from."""

    def __init__(
        self, source, shards=2, tp=1, copies=1, *, device="cpu", credentials=None, port=0,
        shard_port=0, router=None, **shard_options,
    ):  # fmt: skip
        self.source = source if hasattr(source, "spec") else Checkpoint.open(source)
        self.credentials = credentials or Credentials()
        self.placement = round_robin(self.source.spec, shards, tp, copies)
        self._device, self._shard_options = device, shard_options | {"port": shard_port}
        self.shards, self.endpoints, self.services, self.admin_calls = {}, {}, [], []
        for plan in self.placement.shards:
            self.start_shard(plan.shard)
        self.service = self.start_router(port=port, **router or {})
        self.address = self.service.address

    @property
    def topology(self):
        source = self.source
        return Topology("test", source.fingerprint, source.spec, self.placement, {**self.endpoints})

    def publish(self):
        for service in self.services:
            service.update(self.topology)

    def start_router(self, port=0, **options):
        self.services.append(RouterService(self, self.credentials, port=port, **options))
        self.publish()
        return self.services[-1]

    def start_shard(self, number):
        plan, spec = self.placement.shards[number], self.source.spec
        slots = dict.fromkeys(Layout, spec.experts * len(spec.layers))
        rows = self.placement.slices[plan.slice]
        self.shards[number] = shard = Shard(
            self.source, rows, slots, self._device, self.credentials, **self._shard_options
        )
        self.endpoints[number] = shard.start(plan.experts)
        self.publish()

    def assign(self, number, experts):
        """Tell the routers that a shard holds `experts`, by layer."""
        plans = list(self.placement.shards)
        plans[number] = replace(plans[number], experts=experts)
        self.placement = replace(self.placement, shards=tuple(plans))
        self.publish()

    def close(self):
        for part in [*self.services, *self.shards.values()]:
            part.stop(0)

    def status(self):
        return {"shards": [shard.stats() for shard in self.shards.values()]}

    def scale(self, shards):
        self.admin_calls.append(("scale", shards))

    def rebalance(self):
        self.admin_calls.append(("rebalance",))


@contextmanager
def pool(*args, **options):
    started = Pool(*args, **options)
    try:
        yield started
    finally:
        started.close()


class Gate:
    """Holds a CPU shard's passes at their start while it is closed."""

    def __init__(self, shard):
        self._open, self.entered = threading.Event(), threading.Event()
        store, program = shard._store, shard._store.program
        self._steps = threading.Semaphore(0)

        def held(layer):
            self.entered.set()
            eventually(lambda: self._open.is_set() or self._steps.acquire(blocking=False), 120)
            return program(layer)

        store.program = held

    def open(self):
        self._open.set()

    def step(self):
        """Let one pass through, and wait for the next."""
        self.entered.clear()
        self._steps.release()
        assert self.entered.wait(30)

    def close(self):
        self._open.clear()
        self.entered.clear()


def eventually(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def assert_right(model, client, layer=0, tokens=16, seed=0, **options):
    batch = model.batch(tokens, seed)
    y = client.forward(layer, *batch, **options)
    assert relative_error(y, model.reference(layer, *batch)) < 0.06


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return synthetic.write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    """The same shape as `model`, with other weights."""
    return synthetic.write(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(params=["direct-shared", "direct-tcp", "router"])
def route(request, monkeypatch):
    if request.param == "direct-tcp":
        monkeypatch.setattr("moeserve.wire.window.MAX_BYTES", 0)  # as if on another machine
    return request.param.partition("-")[0]


@contextmanager
def traffic(model, client, threads=3):
    """Checked calls throughout the block, and a few more after it. A failure is raised."""
    stop, done = threading.Event(), []
    cases = [(seed % 2, model.batch(8 + seed, seed)) for seed in range(threads)]

    def repeat(layer, batch):
        expected = model.reference(layer, *batch)
        while not stop.is_set():
            assert relative_error(client.forward(layer, *batch), expected) < 0.06
            done.append(layer)

    def progress(calls=10):
        goal = len(done) + calls
        eventually(lambda: len(done) >= goal or any(run.done() for run in runs))

    with ThreadPoolExecutor(threads) as executor:
        runs = [executor.submit(repeat, *case) for case in cases]
        try:
            progress()
            yield progress
            progress()
        finally:
            stop.set()
    for run in runs:
        run.result()
