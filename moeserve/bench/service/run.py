"""Starts a pool unless there is one, and runs the chosen cases against it."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from moeserve.bench.service import cases, floors
from moeserve.bench.service.cases import Bench, Row
from moeserve.bench.service.pool import ProcessPool, RandomSource, even_placement
from moeserve.bench.service.worker import Worker
from moeserve.bench.shapes import parse_shape
from moeserve.client import Client
from moeserve.spec.scheme import Format, Scheme
from moeserve.wire.credentials import Credentials

WIRE_TOKENS = [1, 32, 128, 2048]


@dataclass(frozen=True)
class Plan:
    cases: list[str]
    shape: str  # these two are of the benchmark's own pool
    layers: int
    connect: str | None
    device: str
    tokens: list[int]
    frontends: list[int]
    fanout_shards: int
    wire_shards: int
    seconds: float
    backends: list[str]  # of vLLM's layer, to time beside the pool


def _kernels(plan: Plan) -> dict[int, Row]:
    counts = plan.tokens if "latency" in plan.cases else []
    if plan.backends:
        counts = [*counts, *(count * cases.DECODE_TOKENS for count in [1, *plan.frontends])]
    with Worker() as device:
        return device.run(floors.kernels, plan.shape, counts, plan.backends) if counts else {}


def run(plan: Plan) -> Iterator[Row]:
    spec = parse_shape(plan.shape).spec(Scheme(Format.FP8_BLOCK), plan.layers)
    with ExitStack() as stack:
        if plan.connect:
            with Client(plan.connect) as client:
                spec, credentials = client.spec, Credentials.from_env()
            bench = Bench(plan.connect, credentials, spec, plan.device, plan.seconds, None, {})
        elif {"latency", "pooling", "prefill"}.intersection(plan.cases):
            kernels = _kernels(plan)
            own = ProcessPool(RandomSource(spec), even_placement(spec, 1), plan.device)
            stack.enter_context(own)
            bench = Bench(own.address, Credentials(), spec, plan.device, plan.seconds, own, kernels)
        if "latency" in plan.cases:
            yield from cases.latency(bench, plan.tokens)
        if "pooling" in plan.cases:
            yield from cases.pooling(bench, plan.frontends)
        if "prefill" in plan.cases:
            yield from cases.prefill(bench, max(plan.tokens))
    if "fanout" in plan.cases:
        yield from cases.fanout(spec, plan.fanout_shards, plan.seconds)
    if "wire" in plan.cases:
        sizes = [tokens for tokens in WIRE_TOKENS if tokens <= max(plan.tokens)]
        yield from cases.wire(plan.wire_shards, sizes, plan.seconds / 2)
