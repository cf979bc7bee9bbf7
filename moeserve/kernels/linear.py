"""A linear layer on quantized weights."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from moeserve.errors import InvalidRequest
from moeserve.kernels.reference import round_to_fp8
from moeserve.kernels.weights import Matrix
from moeserve.spec.scheme import Layout


class QuantLinear(torch.nn.Module):
    """`x @ matrix.T + bias` for inference, with the arithmetic of an expert's first GEMM.

    It runs wherever its input is. `matrix` stays in host memory, and is laid out for a device
    on the first call there.
    """

    _version = 2  # of its state dict; version 1 is empty
    values: Tensor
    scales: Tensor | None
    bias: Tensor | None

    def __init__(
        self, matrix: Matrix, bias: Tensor | None = None, fp8_activations: bool = True
    ) -> None:
        super().__init__()
        if matrix.values.ndim != 2:
            raise InvalidRequest(f"the weights are {list(matrix.values.shape)}, not [out, in]")
        self.out_features, self.in_features = matrix.values.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise InvalidRequest(f"the bias is {list(bias.shape)}, not [{self.out_features}]")
        self.fp8_activations = fp8_activations and matrix.layout is not Layout.BF16
        self.layout, matrix = matrix.layout, matrix.to("cpu")
        bias = None if bias is None else bias.detach().to("cpu", torch.float32)
        for name, tensor in ("values", matrix.values), ("scales", matrix.scales), ("bias", bias):
            self.register_buffer(name, tensor)
        self._prepared: dict[torch.device, Callable[[Tensor], Tensor]] = {}

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point() or x.shape[-1:] != (self.in_features,):
            raise InvalidRequest(
                f"x is {x.dtype} {list(x.shape)}; this layer takes floats [..., {self.in_features}]"
            )
        if x.device not in self._prepared:
            self._prepared = {x.device: self._prepare(x.device)}
        y = self._prepared[x.device](x.reshape(-1, self.in_features))
        return y.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, layout={self.layout}"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_prepared": {}}

    def _apply(self, fn: Callable, recurse: bool = True) -> Self:
        """`to` and its relatives would cast FP8 values, or put a second copy on the device."""
        return self

    def _load_from_state_dict(self, state: dict, prefix: str, metadata: dict, *rest: Any) -> None:
        if metadata.get("version") != 1:
            self._prepared = {}
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    def _prepare(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        matrix = Matrix(self.layout, self.values, self.scales)
        if device.type == "cuda":
            from moeserve.kernels.dense import FusedLinear

            return FusedLinear(matrix, self.bias, self.fp8_activations, device)
        weight = matrix.dequantize().to(device, torch.bfloat16)
        bias = None if self.bias is None else self.bias.to(device)

        def run(x: Tensor) -> Tensor:
            rounded = round_to_fp8(x, self.in_features) if self.fp8_activations else x
            y = torch.nn.functional.linear(rounded.bfloat16(), weight)
            return (y if bias is None else y + bias).to(x.dtype)

        return run
