"""Experts on a GPU: a fixed arena of slots per layout, and a table from (layer, expert) to slot."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from moeserve.errors import InvalidRequest
from moeserve.kernels.arena import Projection
from moeserve.kernels.experts import FusedExperts, Scratch
from moeserve.kernels.gpu import describe_gpu
from moeserve.kernels.weights import ExpertWeights
from moeserve.shard.store import Program
from moeserve.spec.memory import MAX_PASS_TOKENS
from moeserve.spec.model import ModelSpec
from moeserve.spec.scheme import Layout


class Arena:
    def __init__(
        self, spec: ModelSpec, layout: Layout, width: int, slots: int, device: torch.device
    ) -> None:
        ue8m0 = any(scheme.ue8m0 for scheme in spec.layers.values())
        self.gate_up = Projection(layout, ue8m0, slots, (width, spec.hidden), 2, spec.bias, device)
        self.down = Projection(layout, ue8m0, slots, (spec.hidden, width), 1, spec.bias, device)
        self.free = list(range(slots))

    def put(self, slots: Sequence[int], weights: ExpertWeights) -> set[int]:
        """Returns the slots that hold an exact matrix."""
        return (
            self.gate_up.put(slots, 0, weights.gate, weights.gate_bias)
            | self.gate_up.put(slots, 1, weights.up, weights.up_bias)
            | self.down.put(slots, 0, weights.down, weights.down_bias)
        )


class GpuStore:
    def __init__(
        self,
        spec: ModelSpec,
        width: int,
        slots: Mapping[Layout, int],
        device: torch.device,
        chunk_tokens: int = MAX_PASS_TOKENS,
    ) -> None:
        self._spec, self._device, self._gpu = spec, device, describe_gpu(device)
        self._slots: dict[int, dict[int, int]] = {layer: {} for layer in spec.layers}
        self._exact_layers: set[int] = set()
        self._programs: dict[tuple[object, ...], Program] = {}
        self._share = min(max(sum(slots.values()), 1) / (len(spec.layers) * spec.experts), 1)
        self._stream = torch.Stream(device)
        with self._aside():
            self._arenas = {
                layout: Arena(spec, layout, width, max(slots.get(layout, 0), 1), device)
                for layout in {scheme.layout for scheme in spec.layers.values()}
            }
            self._scratch = Scratch(spec, width, chunk_tokens, device)
            shape = (max(spec.layers) + 1, spec.experts)
            self._table = torch.full(shape, -1, dtype=torch.int32, device=device)
        self.weight_bytes = self._arena_bytes()
        self.scratch_bytes = self._scratch.nbytes

    def put(self, layer: int, experts: Sequence[int], weights: ExpertWeights) -> None:
        arena, held = self._arenas[self._spec.layers[layer].layout], self._slots[layer]
        new = [expert for expert in experts if expert not in held]
        if len(new) > len(arena.free):
            raise InvalidRequest(
                f"layer {layer} needs {len(new)} more slots and {len(arena.free)} are free"
            )
        slots = held | dict(zip(new, arena.free, strict=False))
        with self._aside():
            if arena.put([slots[expert] for expert in experts], weights):
                self._exact_layers.add(layer)
        del arena.free[: len(new)]
        self.weight_bytes = self._arena_bytes()
        self._publish(layer, slots)

    def drop(self, layer: int, experts: Sequence[int]) -> None:
        held = self._slots[layer]
        self._publish(layer, {e: slot for e, slot in held.items() if e not in experts})
        arena = self._arenas[self._spec.layers[layer].layout]
        arena.free += [held[expert] for expert in set(experts) & held.keys()]

    def program(self, layer: int) -> Program:
        scheme, exact = self._spec.layers[layer], layer in self._exact_layers
        arena = self._arenas[scheme.layout]
        groups = (arena.gate_up.mx_scales is None, arena.down.mx_scales is None) if exact else None
        key = (arena, scheme.fp8_activations, groups)
        if key not in self._programs:
            self._programs[key] = FusedExperts(
                *(self._spec, arena.gate_up, arena.down, self._table),
                *(self._share, self._scratch, self._gpu),
                exact=exact,
                fp8_activations=scheme.fp8_activations,
            )
        return self._programs[key]

    def _arena_bytes(self) -> int:
        return sum(arena.gate_up.nbytes + arena.down.nbytes for arena in self._arenas.values())

    def _publish(self, layer: int, slots: dict[int, int]) -> None:
        row = [slots.get(expert, -1) for expert in range(self._spec.experts)]
        with self._aside():
            self._table[layer] = torch.tensor(row, dtype=torch.int32)
        self._slots[layer] = slots

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Work on a stream that holds up no batch, after what the caller queued, and finish it."""
        if self._device.type != "cuda":  # Triton's interpreter
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with self._stream:
            yield
        self._stream.synchronize()
