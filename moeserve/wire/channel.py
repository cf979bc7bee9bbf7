"""gRPC settings. The client's and the server's must agree, so they stand together."""

import grpc

from moeserve.wire.address import split
from moeserve.wire.credentials import Credentials

MAX_MESSAGE_BYTES = 256 << 20
MAX_CONNECTIONS = 1024
PING_MS = 5_000  # a silent peer is pinged this often, and dropped if it is silent as long again

_SHARED = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", -1),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]
SERVER_OPTIONS = [
    *_SHARED,
    # Frontends are allowed long pauses, such as loading their own weights.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.max_allowed_incoming_connections", MAX_CONNECTIONS),
    ("grpc.server_handshake_timeout_ms", 10_000),
]
CLIENT_OPTIONS = [
    *_SHARED,
    ("grpc.keepalive_time_ms", PING_MS),
    ("grpc.keepalive_timeout_ms", PING_MS),
    ("grpc.http2.ping_timeout_ms", PING_MS),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.min_reconnect_backoff_ms", 3_000),  # despite its name, the timeout of one attempt
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.use_local_subchannel_pool", 1),
    # The client retries whole requests itself; gRPC's retries would keep a copy of each.
    ("grpc.enable_retries", 0),
    # Shards are reached without a proxy, so routers are too.
    ("grpc.enable_http_proxy", 0),
]


def open_channel(address: str, credentials: Credentials) -> grpc.Channel:
    split(address)
    target = f"dns:///{address}"
    if not credentials.ca:
        return grpc.insecure_channel(target, CLIENT_OPTIONS)
    name = credentials.server_name
    options = [*CLIENT_OPTIONS, *([("grpc.ssl_target_name_override", name)] if name else [])]
    return grpc.secure_channel(target, credentials.grpc_channel(), options)


def bearer(token: str | None) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {token}"),) if token else ()
