"""Times `QuantFP8` against the memory's rate, and `QuantLinear` against cuBLAS."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moeserve.bench.ceilings import measure_ceilings
from moeserve.bench.shapes import random_matrix
from moeserve.bench.timer import median_us
from moeserve.kernels.linear import QuantLinear
from moeserve.kernels.quant import QuantFP8
from moeserve.kernels.weights import Matrix
from moeserve.spec.scheme import Layout

COLD_BYTES = 200 << 20  # of inputs in turn, so that none stays in L2


def _copies(size: int) -> int:
    return min(max(-(-COLD_BYTES // size), 2), 32)


def time_quantizing(tokens: int, hidden: int, device: torch.device) -> Iterator[dict[str, Any]]:
    """A dynamic scale per tensor needs the input twice, so it moves 5 bytes an element, not 3."""
    count = tokens * hidden
    inputs = torch.randn(_copies(2 * count), tokens, hidden, device=device).bfloat16()
    static = torch.ones(1, device=device)
    for name, op, scale, moved in (
        ("tensor-static", QuantFP8("tensor"), static, 3),
        ("tensor-dynamic", QuantFP8("tensor"), None, 5),
        ("token", QuantFP8("token"), None, 3),
        ("token-pow2", QuantFP8("token", power_of_two=True), None, 3),
        ("group-128", QuantFP8("group"), None, 3 + 4 / 128),
        ("group-32-pow2", QuantFP8("group", 32, power_of_two=True), None, 3 + 4 / 32),
    ):
        (us,) = median_us([[partial(op, x, scale) for x in inputs]], device)
        share = moved * count / us / measure_ceilings(device).read
        yield {"op": name, "tokens": tokens, "inputs": hidden, "us": us, "of_read_rate": share}


def _cublas(matrix: Matrix, x: Tensor) -> Tensor:
    """The same job: quantize per token, then multiply."""
    assert matrix.scales is not None
    values, scales = QuantFP8("token", power_of_two=True)(x)
    return torch._scaled_mm(values, matrix.values.T, scales, matrix.scales.T, out_dtype=x.dtype)


def time_linear(
    counts: Sequence[int], outputs: int, inputs: int, device: torch.device
) -> Iterator[dict[str, Any]]:
    stack = random_matrix(Layout.ROW, _copies(outputs * inputs), outputs, inputs, device)
    matrices = [stack[index] for index in range(len(stack.values))]
    layers = [QuantLinear(matrix) for matrix in matrices]
    for tokens in counts:
        x = torch.randn(tokens, inputs, device=device).bfloat16()
        used = 2 if tokens > 2048 else None
        ours = [partial(layer, x) for layer in layers[:used]]
        theirs = [partial(_cublas, matrix, x) for matrix in matrices[:used]]
        us, peer = median_us([ours, theirs], device)
        sizes = {"tokens": tokens, "outputs": outputs, "inputs": inputs}
        yield {"op": "linear", **sizes, "us": us, "scaled_mm_us": peer, "ratio": us / peer}
