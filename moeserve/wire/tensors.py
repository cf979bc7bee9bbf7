"""Tensors as raw bytes."""

from functools import lru_cache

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
_CODES: dict[object, int] = {dtype: code for code, dtype in _DTYPES.items()} | {
    np.dtype(np.float32): pb.DTYPE_FLOAT32,
    np.dtype(np.int32): pb.DTYPE_INT32,
    np.dtype(np.int64): pb.DTYPE_INT64,
}
_MAX_SIDE = 1 << 31


def raw(tensor: Tensor) -> np.ndarray:
    """A contiguous host matrix as `[rows, bytes per row]` uint8, sharing its memory."""
    return tensor.view(torch.uint8).numpy()


def encode(tensor: Tensor | np.ndarray, field: int) -> list[bytes | memoryview]:
    """A message's `Tensor` field as protobuf would write it, to be joined with its other fields.

    The join is then the data's only copy, where building a message would make three.
    """
    code, shape = _CODES[tensor.dtype], tensor.shape
    data = memoryview(b"")
    if 0 not in shape:
        array = raw(tensor.cpu().contiguous()) if isinstance(tensor, Tensor) else tensor
        data = np.ascontiguousarray(array).data.cast("B")
    return [_prefix(field, code, shape, len(data)), data]


@lru_cache(1024)
def _prefix(field: int, code: int, shape: tuple[int, ...], size: int) -> bytes:
    inner = pb.Tensor(dtype=code, shape=shape).SerializeToString()  # type: ignore[arg-type]
    inner += _opening(pb.Tensor.DATA_FIELD_NUMBER, size)
    return _opening(field, len(inner) + size) + inner


def _opening(field: int, size: int) -> bytes:
    """The tag and the length, in base 128, of a length-delimited field."""
    digits = [field << 3 | 2]
    while size > 0x7F:
        digits.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*digits, size])


def decode(message: pb.Tensor, name: str) -> Tensor:
    dtype = _DTYPES.get(message.dtype)
    if dtype is None:
        raise InvalidRequest(f"{name} is missing, or its dtype {message.dtype} is not a DType")
    if len(sides := message.shape) != 2:
        raise InvalidRequest(f"{name} has {len(sides)} dimensions; it must have 2")
    rows, columns, data = sides[0], sides[1], message.data
    if not (0 <= rows < _MAX_SIDE and 0 <= columns < _MAX_SIDE):
        raise InvalidRequest(f"{name} has the impossible shape {[rows, columns]}")
    if len(data) != (size := rows * columns * dtype.itemsize):
        raise InvalidRequest(
            f"{name} has {len(data)} bytes, but {dtype} {[rows, columns]} takes {size}"
        )
    if not size:
        return torch.empty(rows, columns, dtype=dtype)
    return torch.frombuffer(bytearray(data), dtype=dtype).view(rows, columns)
