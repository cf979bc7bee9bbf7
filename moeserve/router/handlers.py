"""gRPC's methods, mapped onto a `RouterService`."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import grpc
from google.protobuf.message import Message
from grpc import ServicerContext as Context
from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckResponse

from moeserve.errors import Error, Unauthenticated
from moeserve.v1 import admin_pb2
from moeserve.v1 import experts_pb2 as pb
from moeserve.wire import frames
from moeserve.wire.address import is_loopback
from moeserve.wire.status import MAX_MESSAGE_CHARACTERS, code_of

if TYPE_CHECKING:
    from moeserve.router.service import RouterService

EXPERTS, ADMIN = "moeserve.v1.Experts", "moeserve.v1.Admin"


def handlers(service: "RouterService") -> list[grpc.GenericRpcHandler]:
    def stream(requests: Iterator[bytes], context: Context) -> Iterator[bytes]:
        caller = _caller(context)
        with _as_status(context):
            for data in requests:
                request = frames.parse(pb.ForwardRequest, data)
                yield service.answer(request, _timeout(context), context.is_active, caller)

    def forward(request: pb.ForwardRequest, context: Context) -> bytes:
        return service.answer(request, _timeout(context), context.is_active, _caller(context))

    def describe(request: pb.DescribeRequest, context: Context) -> bytes:
        return service.describe(request).SerializeToString()

    def change(kind: type[Message], action: Callable[[Any], Any]) -> grpc.RpcMethodHandler:
        def handle(request: Message, context: Context) -> bytes:
            offered = token_of(context.invocation_metadata())
            service.credentials.check_admin(offered, is_local(context.peer()))
            return _report(action(request))

        return _unary(kind, handle)

    experts = {
        "Forward": _unary(pb.ForwardRequest, forward),
        "ForwardStream": grpc.stream_stream_rpc_method_handler(stream),
        "Describe": _unary(pb.DescribeRequest, describe),
    }
    admin = {
        "Status": _unary(admin_pb2.StatusRequest, lambda *_: _report(service.status())),
        "Scale": change(admin_pb2.ScaleRequest, lambda asked: service.admin.scale(asked.shards)),
        "Rebalance": change(admin_pb2.RebalanceRequest, lambda _: service.admin.rebalance()),
    }
    return [
        grpc.method_handlers_generic_handler(EXPERTS, experts),
        grpc.method_handlers_generic_handler(ADMIN, admin),
    ]


class Guard(grpc.ServerInterceptor):
    """Checks the token on a call's metadata, so that a stranger's message is never read."""

    def __init__(self, service: "RouterService") -> None:
        self._service = service

    def intercept_service(self, continuation: Any, details: grpc.HandlerCallDetails) -> Any:
        try:
            self._service.authenticate(details.invocation_metadata)
        except Unauthenticated as error:
            message = str(error)
        else:
            return continuation(details)

        def answer(unread: object, context: Context) -> bytes:
            if details.method != f"/{health.SERVICE_NAME}/Check":  # probes have no token
                context.abort(grpc.StatusCode.UNAUTHENTICATED, message)
            return HealthCheckResponse(status=self._service.health).SerializeToString()

        return grpc.stream_unary_rpc_method_handler(answer)


def _unary(kind: type[Message], handle: Callable[[Any, Any], bytes]) -> grpc.RpcMethodHandler:
    def call(data: bytes, context: Context) -> bytes:
        with _as_status(context):
            return handle(frames.parse(kind, data), context)

    return grpc.unary_unary_rpc_method_handler(call)


@contextmanager
def _as_status(context: Context) -> Iterator[None]:
    try:
        yield
    except Error as error:
        context.abort(code_of(error), str(error)[:MAX_MESSAGE_CHARACTERS])


def _report(result: Any) -> bytes:
    return admin_pb2.Report(json=json.dumps(result or {})).SerializeToString()


def token_of(metadata: Iterable[tuple[str, Any]]) -> str:
    scheme, _, token = dict(metadata).get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else ""


def _timeout(context: Context) -> float | None:
    """A little short of the call's deadline, so that the error that names the cause gets there."""
    left = context.time_remaining()
    return None if left > 1e9 else left - min(0.05, left / 10)


def _caller(context: Context) -> int:
    return hash(context.peer()) % (1 << 64)


def is_local(peer: str) -> bool:
    host = unquote(peer).partition(":")[2].rpartition(":")[0]
    return is_loopback(host.strip("[]"))
