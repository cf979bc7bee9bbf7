"""A shard's weights on its device."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from moeserve.kernels.weights import ExpertWeights
from moeserve.spec.memory import MAX_PASS_TOKENS
from moeserve.spec.model import ModelSpec
from moeserve.spec.scheme import Layout


class Program(Protocol):
    """Writes each token's weighted sum over the experts that the store holds into `out`.

    On a GPU it neither allocates nor synchronises, so it can be captured in a CUDA graph, and it
    compiles once per token count. Programs share scratch memory: run one at a time.
    """

    def __call__(
        self,
        layer: Tensor,  # [1] int32
        hidden: Tensor,  # [T, H] bf16
        ids: Tensor,  # [T, k] int32; -1, or an expert that is not held, adds nothing
        weights: Tensor,  # [T, k] fp32
        out: Tensor,  # [T, H] bf16
    ) -> None: ...


class ExpertStore(Protocol):
    """Slots for one slice of experts. One thread may `put` and `drop` while another computes."""

    weight_bytes: int
    scratch_bytes: int

    def put(self, layer: int, experts: Sequence[int], weights: ExpertWeights) -> None:
        """Fill free slots; the experts are served once this returns."""

    def drop(self, layer: int, experts: Sequence[int]) -> None:
        """Free the slots of experts that no queued or running batch uses."""

    def program(self, layer: int) -> Program:
        """Layers with the same arithmetic share one object. A `put` may change which."""


def open_store(
    spec: ModelSpec,
    width: int,
    slots: Mapping[Layout, int],
    device: torch.device,
    tokens: int = MAX_PASS_TOKENS,
) -> ExpertStore:
    """`width` is the slice's row count; `slots` counts (layer, expert) pairs, spare ones too."""
    if device.type == "cuda":
        from moeserve.shard.gpu_store import GpuStore

        return GpuStore(spec, width, slots, device, tokens)
    from moeserve.shard.cpu_store import CpuStore

    return CpuStore(spec)
