"""How errors cross the wire: as gRPC status codes, and as kinds of frame."""

import re

import grpc
from grpc import StatusCode

from moeserve.errors import (
    DeadlineExceeded,
    Error,
    InvalidRequest,
    Overloaded,
    Unauthenticated,
    Unavailable,
    WrongModel,
)
from moeserve.v1 import frames_pb2 as pb

MAX_MESSAGE_CHARACTERS = 1000  # gRPC drops a status whose metadata passes 8 KiB


class Moved(Unavailable):
    """A shard does not hold what it was asked for: the caller's placement is stale."""


class Cancelled(Unavailable):
    """The caller has gone, or the router is closing."""


# Subclasses come before their bases.
_CODES: dict[type[Error], StatusCode] = {
    WrongModel: StatusCode.FAILED_PRECONDITION,
    InvalidRequest: StatusCode.INVALID_ARGUMENT,
    Unauthenticated: StatusCode.UNAUTHENTICATED,
    Overloaded: StatusCode.RESOURCE_EXHAUSTED,
    Unavailable: StatusCode.UNAVAILABLE,
    DeadlineExceeded: StatusCode.DEADLINE_EXCEEDED,
    Error: StatusCode.INTERNAL,
}
_ERRORS = {code: error for error, code in _CODES.items()} | {StatusCode.CANCELLED: Unavailable}

REFUSALS: dict[int, type[Error]] = {
    pb.KIND_WRONG_MODEL: WrongModel,
    pb.KIND_INVALID: InvalidRequest,
    pb.KIND_UNAUTHENTICATED: Unauthenticated,
    pb.KIND_OVERLOADED: Overloaded,
    pb.KIND_MOVED: Moved,
    pb.KIND_UNAVAILABLE: Unavailable,
}


def code_of(error: Error) -> StatusCode:
    return next(code for kind, code in _CODES.items() if isinstance(error, kind))


def refusal_of(error: Error) -> int:
    return next(refusal for refusal, kind in REFUSALS.items() if isinstance(error, kind))


def error_of(failure: grpc.RpcError, address: str) -> Error:
    code, details = failure.code(), failure.details() or failure.code().name
    _, _, cause = details.partition("last error: ")  # of a connection that could not be made
    if re.search("CERTIFICATE_VERIFY_FAILED|Hostname Verification|is not in peer cert", cause):
        return Unauthenticated(f"{address}: {cause}; check MOESERVE_TLS_CA and MOESERVE_TLS_NAME")
    if "Connection refused" in cause:
        return Unavailable(f"nothing listens at {address}: the connection was refused")
    if re.search("Socket closed|Connection reset", cause):
        return Unavailable(
            f"{address} closed the connection; if it uses TLS, set MOESERVE_TLS_CA, "
            "and for mutual TLS also MOESERVE_TLS_CERT and MOESERVE_TLS_KEY"
        )
    # gRPC reports a connection that broke under a call as UNKNOWN or INTERNAL at times.
    if code in (StatusCode.UNKNOWN, StatusCode.INTERNAL) and details.startswith(
        ("Stream removed", "Received RST_STREAM")
    ):
        code = StatusCode.UNAVAILABLE
    return _ERRORS.get(code, Error)(f"{address}: {details}")


def check_fingerprint(served: str, expected: str) -> None:
    if served != expected:
        raise WrongModel(
            f"the pool holds a different model: its weights have fingerprint {served}, "
            f"and the caller expects {expected[:128]}"
        )
