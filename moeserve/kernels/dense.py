"""A linear layer on a GPU: the grouped GEMM with one expert and no routing."""

import torch
import triton
from torch import Tensor

from moeserve.kernels.arena import Projection
from moeserve.kernels.experts import launch
from moeserve.kernels.gpu import describe_gpu
from moeserve.kernels.problem import Operands, activation_type, describe_gemm
from moeserve.kernels.route import quantize_tokens
from moeserve.kernels.tiles import linear_tiles
from moeserve.kernels.weights import Matrix

CHUNK_TOKENS = 8192  # in one launch, which bounds the temporaries


class FusedLinear:
    def __init__(
        self, matrix: Matrix, bias: Tensor | None, fp8_activations: bool, device: torch.device
    ) -> None:
        self._gpu = describe_gpu(device)
        outputs, inputs = matrix.values.shape
        self._weights = Projection(
            matrix.layout, False, 1, (outputs, inputs), 1, bias is not None, device
        )
        exact = bool(self._weights.put([0], 0, matrix[None], None if bias is None else bias[None]))
        self._gemm = describe_gemm(self._weights, self._gpu, exact, fp8_activations)
        self._dtype = activation_type(matrix.layout, self._gpu, exact, fp8_activations)

    def __call__(self, x: Tensor) -> Tensor:
        x, out = x.contiguous(), x.new_empty(len(x), self._gemm.outputs)
        with torch.cuda.device_of(x):
            for start in range(0, len(x), CHUNK_TOKENS):
                self._run(x[start : start + CHUNK_TOKENS], out[start : start + CHUNK_TOKENS])
        return out

    def _run(self, x: Tensor, out: Tensor) -> None:
        gemm, rows = self._gemm, len(x)
        a = x.new_empty(rows, gemm.planes, gemm.k, dtype=self._dtype)
        scales = x.new_empty(rows, dtype=torch.float32)
        quantize_tokens(x, a, scales, gemm)
        for span, tile in linear_tiles(gemm, rows, self._gpu):
            operands = Operands(a[span], scales[span], *self._weights.tensors, out[span])
            count = span.stop - span.start
            launch(operands, count, triton.cdiv(count, tile.height), gemm, tile, self._gpu)
