"""A stand-in for a frontend: host tensors, layer after layer, with a pause for attention."""

import itertools
import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from moeserve.bench.service.floors import sample_us, spin_until
from moeserve.bench.shapes import random_batch
from moeserve.client import Client
from moeserve.wire.credentials import Credentials

Transport = Literal["tcp", "shared", "grpc"]  # "shared": the direct route, with shared memory


@dataclass(frozen=True)
class Frontend:
    address: str
    credentials: Credentials
    tokens: int
    transport: Transport

    def alone(self, seconds: float) -> list[float]:
        """Each call's µs, back to back."""
        with self._connect() as client:
            return sample_us(self._walker(client), seconds)

    def among_others(self, start: float, seconds: float, pause: float) -> list[float]:
        """Each call's µs, from wall time `start` on. It is running well before then."""
        with self._connect() as client:
            step = self._walker(client)
            samples: list[float] = []
            shift = time.time() - time.perf_counter()
            start, end = start - shift, start + seconds - shift
            while (before := time.perf_counter()) < end or not samples:
                step()
                after = time.perf_counter()
                if after >= start:
                    samples.append((after - before) * 1e6)
                spin_until(after + pause)
            return samples

    def _connect(self) -> Client:
        return Client(
            self.address,
            "router" if self.transport == "grpc" else "direct",
            credentials=self.credentials,
            timeout=300,
            shared_memory=self.transport == "shared",
        )

    def _walker(self, client: Client) -> Callable[[], object]:
        torch.manual_seed(os.getpid())
        spec, layers = client.spec, sorted(client.spec.layers)
        first = random.randrange(len(layers))
        # An odd count, so that a layer sees all the routings in turn.
        hidden = random_batch(spec, self.tokens)[0]
        routings = [_routing(client, self.tokens) for _ in range(7 if self.tokens <= 512 else 1)]
        steps = zip(itertools.cycle(layers[first:] + layers[:first]), itertools.cycle(routings))

        def step() -> object:
            layer, (ids, weights) = next(steps)
            return client.forward(layer, hidden, ids, weights)

        return step


def _routing(client: Client, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    _, ids, weights = random_batch(client.spec, tokens)
    return ids, weights
