"""Tensors as raw bytes."""

import math

import numpy as np
import torch
from torch import Tensor

from moeserve.errors import InvalidRequest
from moeserve.v1 import experts_pb2 as pb

_DTYPES = {
    pb.DTYPE_BFLOAT16: torch.bfloat16,
    pb.DTYPE_FLOAT16: torch.float16,
    pb.DTYPE_FLOAT32: torch.float32,
    pb.DTYPE_INT32: torch.int32,
    pb.DTYPE_INT64: torch.int64,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_MAX_SIDE = 1 << 31


def raw(tensor: Tensor) -> np.ndarray:
    """A contiguous host matrix as `[rows, bytes per row]` uint8, sharing its memory."""
    return tensor.view(torch.uint8).numpy()


def encode(tensor: Tensor, message: pb.Tensor) -> None:
    """Fill `message` in place: assigning a finished one would copy its data again."""
    message.dtype = _CODES[tensor.dtype]
    message.shape.extend(tensor.shape)
    if tensor.numel():
        message.data = raw(tensor.cpu().contiguous().view(1, -1)).tobytes()


def decode(message: pb.Tensor, name: str) -> Tensor:
    dtype = _DTYPES.get(message.dtype)
    if dtype is None:
        raise InvalidRequest(f"{name} is missing, or its dtype {message.dtype} is not a DType")
    if len(message.shape) != 2:
        raise InvalidRequest(f"{name} has {len(message.shape)} dimensions; it must have 2")
    shape, data = list(message.shape), message.data
    if not all(0 <= side < _MAX_SIDE for side in shape):
        raise InvalidRequest(f"{name} has the impossible shape {shape}")
    if len(data) != (size := math.prod(shape) * dtype.itemsize):
        raise InvalidRequest(f"{name} has {len(data)} bytes, but {dtype} {shape} takes {size}")
    if not size:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)
