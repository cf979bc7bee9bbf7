"""Experts on a CPU: dequantized once, to bf16, and run by the reference."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from moeserve.kernels.reference import DenseExpert, dense_experts, run_experts
from moeserve.kernels.weights import ExpertWeights
from moeserve.shard.store import Program
from moeserve.spec.model import ModelSpec

STEP_TOKENS = 1024  # bounds the temporaries, which are several times [tokens, H] fp32

# oneDNN multiplies by a matrix in its own blocked layout twice as fast while memory is the limit.
_PACKING = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def _pack(matrix: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(matrix) if _PACKING else matrix.clone()


def _project(rows: Tensor, matrix: Tensor) -> Tensor:
    # oneDNN compiles a kernel for each row count and keeps it, at about 0.5 ms and 0.5 MiB. Counts
    # are rounded up to four significant bits, which leaves 64 of them.
    count = rows.shape[0]
    if extra := -count % (1 << max(count.bit_length() - 4, 0)):
        return _project(pad(rows, (0, 0, 0, extra)), matrix)[:count]
    if not matrix.is_mkldnn:
        return linear(rows, matrix)
    return torch.ops.mkldnn._linear_pointwise.default(rows, matrix, None, "none", [], "")


class CpuStore:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._layers: dict[int, dict[int, DenseExpert]] = {layer: {} for layer in spec.layers}
        self.weight_bytes = 0
        self.scratch_bytes = 0

    def put(self, layer: int, experts: Sequence[int], weights: ExpertWeights) -> None:
        def keep(matrix: Tensor) -> Tensor:
            return packer.submit(_pack, matrix).result()

        # malloc gives each thread a heap. One that also held temporaries would be a third gaps.
        # The thread must end, since an idle OpenMP team beside the executor's slows every pass.
        with ThreadPoolExecutor(1, "pack", torch.init_num_threads) as packer:
            dense = dense_experts(weights, range(len(experts)), torch.bfloat16, keep)
        self._publish(layer, self._layers[layer] | dict(zip(experts, dense, strict=True)))

    def drop(self, layer: int, experts: Sequence[int]) -> None:
        self._publish(layer, {e: w for e, w in self._layers[layer].items() if e not in experts})

    def program(self, layer: int) -> Program:
        return self._run

    def _publish(self, layer: int, experts: dict[int, DenseExpert]) -> None:
        # Replaced whole, so that a running batch keeps the mapping that it started with.
        before, self._layers[layer] = self._layers[layer], experts
        for sign, held in ((-1, before), (1, experts)):
            self.weight_bytes += sign * sum(e.gate_up.nbytes + e.down.nbytes for e in held.values())

    def _run(
        self, layer: Tensor, hidden: Tensor, ids: Tensor, weights: Tensor, out: Tensor
    ) -> None:
        number = int(layer)
        experts, fp8 = self._layers[number], self._spec.layers[number].fp8_activations
        for start in range(0, len(hidden), STEP_TOKENS):
            step = slice(start, start + STEP_TOKENS)
            out[step] = run_experts(
                self._spec, experts, hidden[step], ids[step], weights[step], fp8, _project
            )
