"""Tensors as raw bytes."""

import ctypes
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


class _Memory(ctypes.Array[ctypes.c_ubyte]):
    """The bytes from an address on. It keeps their tensor alive."""

    __slots__ = ("tensor",)
    _type_, _length_ = ctypes.c_ubyte, 1 << 46
    tensor: Tensor


def flat(tensor: Tensor) -> memoryview:
    """A contiguous host tensor's own bytes. Going through numpy would cost five torch operators."""
    size, address = tensor.nbytes, tensor.data_ptr()
    assert tensor.is_cpu and tensor.is_contiguous() and (address or not size)
    memory = _Memory.from_address(address)
    memory.tensor = tensor
    return memoryview(memory).cast("B")[:size] if size else memoryview(bytearray())


def encode(tensor: Tensor | np.ndarray, field: int) -> list[bytes | memoryview]:
    """A message's `Tensor` field as protobuf would write it, to be joined with its other fields.

    The join is then the data's only copy, where building a message would make three.
    """
    if isinstance(tensor, Tensor):
        return [opening(tensor, field), flat(tensor.cpu().contiguous())]
    return [opening(tensor, field), tensor.tobytes()]


def opening(tensor: Tensor | np.ndarray, field: int) -> bytes:
    """What comes before the data in such a field."""
    return _prefix(field, _CODES[tensor.dtype], tensor.shape, tensor.nbytes)


@lru_cache(1024)
def _prefix(field: int, code: int, shape: tuple[int, ...], size: int) -> bytes:
    inner = pb.Tensor(dtype=code, shape=shape).SerializeToString()  # type: ignore[arg-type]
    inner += _tag(pb.Tensor.DATA_FIELD_NUMBER, size)
    return _tag(field, len(inner) + size) + inner


def _tag(field: int, size: int) -> bytes:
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
