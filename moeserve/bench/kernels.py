"""Times the program that a shard runs for one layer, beside its floor and vLLM's layer."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moeserve.bench.peer import vllm_layer
from moeserve.bench.shapes import parse_shape, random_batch, random_weights
from moeserve.bench.timer import REST_SECONDS, median_us
from moeserve.kernels.reference import exact_experts, relative_error
from moeserve.kernels.weights import ExpertWeights
from moeserve.shard.store import open_store
from moeserve.spec.model import ModelSpec
from moeserve.spec.scheme import Layout, Scheme

CHECKED_TOKENS = 64
CHUNK_TOKENS = 8192  # more than a shard's pass, to time the kernels beside vLLM's on a whole batch
LARGE = 512  # more tokens than this take fewer routings, and a rest before each turn

Forward = Callable[[Tensor, Tensor, Tensor], Tensor]


def _needing(
    held: int, spec: ModelSpec, tokens: int, device: torch.device, skew: float
) -> list[Tensor]:
    """A batch as a router sends it: of tokens that each chose one of the first `held` experts."""
    batch = list(random_batch(spec, tokens, device, skew))
    while (foreign := (batch[1] >= held).all(1)).any():
        batch[1][foreign] = random_batch(spec, int(foreign.sum()), device, skew)[1]
    return batch


class Case:
    """One token count: the same batches and reference for every contestant."""

    def __init__(self, spec: ModelSpec, weights: ExpertWeights, tokens: int, skew: float) -> None:
        self.tokens, self.device = tokens, weights.down.values.device
        held = len(weights.down.values)
        torch.manual_seed(tokens)
        routings = 2 if tokens > LARGE else 8
        batches = [_needing(held, spec, tokens, self.device, skew) for _ in range(routings)]
        self.batches = [(batches[0][0], ids, routing) for _, ids, routing in batches]
        # Small batches are checked together, since one token's error says little.
        self._checked = self.batches[: -(-CHECKED_TOKENS // tokens)]
        parts = zip(*self._checked, strict=True)
        x, ids, routing = (torch.cat([each[-CHECKED_TOKENS:] for each in part]) for part in parts)
        self._reference = exact_experts(spec, weights, x, ids.where(ids < held, -1), routing)

        size = 3 * spec.hidden * spec.intermediate
        pairs = [ids[ids < held] for _, ids, _ in batches]
        touched = statistics.mean(len(experts.unique()) for experts in pairs)
        self.bytes = touched * size * weights.down.values.itemsize + 4 * tokens * spec.hidden
        self.operations = 2 * statistics.mean(map(len, pairs)) * size

    def measure(self, layers: Sequence[Forward]) -> list[dict[str, float]]:
        errors = [self._error(layer) for layer in layers]
        calls = [[partial(layer, *batch) for batch in self.batches] for layer in layers]
        times = median_us(calls, self.device, REST_SECONDS if self.tokens > LARGE else 0)
        return [{"us": us, "error": error} for us, error in zip(times, errors, strict=True)]

    def _error(self, layer: Forward) -> float:
        y = torch.cat([layer(*batch)[-CHECKED_TOKENS:].clone() for batch in self._checked])
        return relative_error(y, self._reference)


def run(
    shape: str,
    scheme: Scheme,
    counts: Sequence[int],
    skew: float,
    backends: Sequence[str],
    shards: int = 1,
) -> Iterator[dict[str, Any]]:
    """A row per token count. `peer` is the fastest of vLLM's `backends` for that count."""
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    spec = parse_shape(shape).spec(scheme)
    torch.manual_seed(0)
    held = -(-spec.experts // shards)
    weights = random_weights(replace(spec, experts=held), scheme.layout, device)
    for matrix in (weights.gate, weights.up, weights.down):
        if scheme.ue8m0 and scheme.layout is Layout.BLOCK and matrix.scales is not None:
            matrix.scales.log2_().round_().exp2_()
    cases = [Case(spec, weights, tokens, skew) for tokens in sorted(set(counts))]
    store = open_store(spec, spec.intermediate, {scheme.layout: held}, device, CHUNK_TOKENS)
    store.put(0, range(held), weights)
    program, layer = store.program(0), torch.zeros(1, dtype=torch.int32, device=device)

    def forward(hidden: Tensor, ids: Tensor, routing: Tensor) -> Tensor:
        out = torch.empty_like(hidden)
        program(layer, hidden, ids, routing, out)
        return out

    with ExitStack() as stack:
        peers = [stack.enter_context(vllm_layer(spec, weights, name)) for name in backends]
        results = [case.measure([forward, *peers]) for case in cases]

    for case, (result, *others) in zip(cases, results, strict=True):
        row = {"shape": shape, "format": scheme.format, "tokens": case.tokens, **result}
        row["tflops"] = case.operations / result["us"] / 1e6
        row["gb_per_s"] = case.bytes / result["us"] / 1e3
        if device.type == "cuda":
            from moeserve.bench.ceilings import measure_ceilings

            ceilings = measure_ceilings(device)
            floor = ceilings.floor_us(case.bytes, case.operations, scheme.fp8_activations)
            row |= {"floor_us": floor, "over_floor": result["us"] / floor}
        if backends:
            backend, best = min(zip(backends, others, strict=True), key=lambda pair: pair[1]["us"])
            row |= {"peer": backend, "peer_us": best["us"], "peer_error": best["error"]}
            row["speedup"] = best["us"] / result["us"]
        yield row
