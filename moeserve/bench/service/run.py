"""Starts a pool unless there is one, and runs the chosen cases against it."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from moeserve.bench.service import cases
from moeserve.bench.service.cases import Bench, Row
from moeserve.bench.service.pool import ProcessPool, RandomSource, even_placement
from moeserve.client import Client
from moeserve.spec.model import ModelSpec
from moeserve.wire.credentials import Credentials

WIRE_TOKENS = [1, 32, 128, 2048]


@dataclass(frozen=True)
class Plan:
    cases: list[str]
    spec: ModelSpec  # of the benchmark's own pool
    connect: str | None
    device: str
    tokens: list[int]
    frontends: list[int]
    fanout_shards: int
    wire_shards: int
    seconds: float
    peer_us: dict[int, float]  # vLLM's layer, by token count; empty if it was not timed


def run(plan: Plan) -> Iterator[Row]:
    spec = plan.spec
    with ExitStack() as stack:
        if plan.connect:
            with Client(plan.connect) as client:
                spec = client.spec
            bench = Bench(
                plan.connect, Credentials.from_env(), spec, plan.device, plan.seconds, None
            )
        elif {"latency", "pooling", "prefill"}.intersection(plan.cases):
            own = ProcessPool(RandomSource(spec), even_placement(spec, 1), plan.device)
            stack.enter_context(own)
            bench = Bench(own.address, Credentials(), spec, plan.device, plan.seconds, own)
        if "latency" in plan.cases:
            yield from cases.latency(bench, plan.tokens)
        if "pooling" in plan.cases:
            yield from cases.pooling(bench, plan.frontends, plan.peer_us)
        if "prefill" in plan.cases:
            yield from cases.prefill(bench, max(plan.tokens))
    if "fanout" in plan.cases:
        yield from cases.fanout(spec, plan.fanout_shards, plan.seconds)
    if "wire" in plan.cases:
        sizes = [tokens for tokens in WIRE_TOKENS if tokens <= max(plan.tokens)]
        yield from cases.wire(plan.wire_shards, sizes, plan.seconds / 2)
