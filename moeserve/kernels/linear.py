"""A linear layer on quantized weights."""

import torch
from torch import Tensor

from moeserve.errors import InvalidRequest
from moeserve.kernels.reference import round_to_fp8
from moeserve.kernels.weights import Matrix


class QuantLinear(torch.nn.Module):
    """`x @ matrix.T + bias`, with the arithmetic of an expert's first GEMM."""

    def __init__(
        self, matrix: Matrix, bias: Tensor | None = None, fp8_activations: bool = True
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = matrix.values.shape
        self.fp8_activations = fp8_activations
        self._weight = matrix.dequantize().bfloat16()
        self._bias = bias

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise InvalidRequest(
                f"x is {list(x.shape)}; this layer takes {self.in_features} inputs"
            )
        rounded = round_to_fp8(x, self.in_features) if self.fp8_activations else x
        y = torch.nn.functional.linear(rounded.bfloat16(), self._weight)
        return (y if self._bias is None else y.float() + self._bias).to(x.dtype)
