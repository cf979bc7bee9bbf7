"""The frames on a shard's socket, as `protos/moeserve/v1/frames.proto` describes them."""

from functools import lru_cache
from typing import NamedTuple, TypeVar

from google.protobuf.message import DecodeError, Message

from moeserve.errors import Error, InvalidRequest
from moeserve.spec.model import ModelSpec
from moeserve.v1.frames_pb2 import KIND_FORWARD, KIND_OK, Header
from moeserve.wire.status import MAX_MESSAGE_CHARACTERS, refusal_of

VERSION = 1
HEAD_BYTES = 64
MAX_TOKENS = 512  # in one frame
MAX_SMALL_BYTES = 64 << 10  # of any body that is not tensors
ALIGNMENT = 128
HEARTBEAT = 0.1  # seconds between WORKING frames

M = TypeVar("M", bound=Message)


class Body(NamedTuple):
    """Byte offsets in the body of a FORWARD frame. The routing weights come first."""

    scales: int
    ids: int
    ids_end: int
    hidden: int
    end: int


def body_of(spec: ModelSpec, tokens: int, fp8: bool) -> Body:
    scales = tokens * spec.top_k * 4
    ids = scales + tokens * 4 * fp8
    ids_end = ids + tokens * spec.top_k * 2
    hidden = -(-ids_end // ALIGNMENT) * ALIGNMENT
    return Body(scales, ids, ids_end, hidden, hidden + tokens * spec.hidden * (1 if fp8 else 2))


def pack(header: Header) -> bytes:
    data = header.SerializeToString()
    return (len(data).to_bytes() + data).ljust(HEAD_BYTES, b"\0")


def unpack(head: bytes) -> Header:
    if head[0] >= HEAD_BYTES:
        raise InvalidRequest("the peer does not speak moeserve's shard protocol")
    return parse(Header, head[1 : 1 + head[0]])


def parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise InvalidRequest(f"the frame does not hold a valid {kind.__name__}") from None


def small_frame(kind: int, body: bytes = b"") -> bytes:
    return pack(Header(kind=kind, size=len(body))) + body  # type: ignore[arg-type]


# Decoding repeats the same few heads, and looking one up is far quicker than protobuf.
@lru_cache(4096)
def forward_head(
    size: int, layer: int, tokens: int, fp8: bool, caller: int, address: int, shared: bool
) -> bytes:
    header = Header(kind=KIND_FORWARD, size=size, layer=layer, tokens=tokens, fp8=fp8)
    header.caller, header.address, header.shared = caller, address, shared
    return pack(header)


@lru_cache(MAX_TOKENS)
def result_head(size: int) -> bytes:
    return pack(Header(kind=KIND_OK, size=size))


def refusal(error: Error) -> bytes:
    return small_frame(refusal_of(error), str(error)[:MAX_MESSAGE_CHARACTERS].encode())


def check_small(header: Header) -> int:
    if header.size > MAX_SMALL_BYTES:
        raise InvalidRequest(
            f"the frame claims {header.size} bytes; the limit is {MAX_SMALL_BYTES}"
        )
    return header.size
