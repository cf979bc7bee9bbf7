"""Tokens and certificates, for gRPC and for the shards' sockets alike."""

import hmac
import os
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import grpc

from moeserve.errors import InvalidRequest, Unauthenticated
from moeserve.wire.address import is_loopback

VARIABLES = {
    "token": "MOESERVE_TOKEN",
    "second_token": "MOESERVE_SECOND_TOKEN",
    "admin_token": "MOESERVE_ADMIN_TOKEN",
    "cert": "MOESERVE_TLS_CERT",
    "key": "MOESERVE_TLS_KEY",
    "ca": "MOESERVE_TLS_CA",
    "mutual": "MOESERVE_TLS_MUTUAL",
    "server_name": "MOESERVE_TLS_NAME",
}
_SWITCH = {"1": True, "true": True, "0": False, "false": False}
_TOKEN = re.compile(r"[!-~]{1,1024}")  # what gRPC metadata can carry


@dataclass(frozen=True)
class Credentials:
    """A server speaks TLS if it has `cert` and `key`; a caller does if it has `ca`."""

    token: str | None = field(default=None, repr=False)
    second_token: str | None = field(default=None, repr=False)  # accepted too, but never sent
    admin_token: str | None = field(default=None, repr=False)
    cert: str | None = None  # paths of PEM files
    key: str | None = None
    ca: str | None = None
    mutual: bool = False  # servers demand a certificate that `ca` signed
    server_name: str | None = None  # checked in servers' certificates instead of the dialled host
    insecure: bool = False  # allows listening beyond loopback without a token and TLS

    def __post_init__(self) -> None:
        for name in ("token", "second_token", "admin_token"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, str) and _TOKEN.fullmatch(value)):
                raise InvalidRequest(
                    f"{VARIABLES[name]} must be 1 to 1024 printable ASCII characters, no spaces"
                )
        if self.second_token and not self.token:
            raise InvalidRequest("MOESERVE_SECOND_TOKEN needs MOESERVE_TOKEN")
        if self.admin_token and self.admin_token in (self.token, self.second_token):
            raise InvalidRequest("MOESERVE_ADMIN_TOKEN must differ from the frontends' tokens")
        if bool(self.cert) != bool(self.key):
            raise InvalidRequest("set both MOESERVE_TLS_CERT and MOESERVE_TLS_KEY, or neither")
        if self.mutual and not (self.cert and self.ca):
            raise InvalidRequest("mutual TLS needs MOESERVE_TLS_CERT, _KEY and _CA")

    @classmethod
    def from_env(cls, **overrides: Any) -> Self:
        """From the `VARIABLES`; an override that is not None wins."""
        # A secret that was read from a file often ends in a newline, or starts with a BOM.
        values: dict[str, Any] = {
            name: value
            for name, variable in VARIABLES.items()
            if (value := os.environ.get(variable, "").strip("\ufeff \t\r\n"))
        }
        if "mutual" in values:
            if values["mutual"].lower() not in _SWITCH:
                raise InvalidRequest(f"MOESERVE_TLS_MUTUAL is {values['mutual']!r}; use 1 or 0")
            values["mutual"] = _SWITCH[values["mutual"].lower()]
        return cls(**values | {name: v for name, v in overrides.items() if v is not None})

    def check_listener(self, host: str) -> None:
        if not (is_loopback(host) or self.insecure or (self.token and self.cert)):
            raise InvalidRequest(
                f"listening on {host!r} needs a token (MOESERVE_TOKEN) and TLS "
                "(MOESERVE_TLS_CERT, _KEY and _CA), or --insecure"
            )
        if self.cert and not self.ca:
            raise InvalidRequest(
                "a pool with TLS needs MOESERVE_TLS_CA, with which routers verify shards; "
                "for a self-signed certificate, name the certificate itself"
            )
        self.server_context()

    def check_token(self, offered: str) -> None:
        if self.token and not _among(offered, self.token, self.second_token, self.admin_token):
            problem = "wrong" if offered else "missing"
            raise Unauthenticated(f"the token is {problem}; set MOESERVE_TOKEN to the pool's")

    def check_admin(self, offered: str, local: bool) -> None:
        if self.admin_token:
            if not _among(offered, self.admin_token):
                raise Unauthenticated("this call needs the admin token; set MOESERVE_ADMIN_TOKEN")
        elif self.token or not local:
            raise Unauthenticated(
                "this call needs an admin token, and the pool has none; "
                "set MOESERVE_ADMIN_TOKEN for the pool and for the caller"
            )

    def server_context(self) -> ssl.SSLContext | None:
        if not self.cert:
            return None
        context = self._context(ssl.PROTOCOL_TLS_SERVER)
        context.verify_mode = ssl.CERT_REQUIRED if self.mutual else ssl.CERT_NONE
        context.num_tickets = 0  # connections last; nothing resumes them
        return context

    def client_context(self) -> ssl.SSLContext | None:
        return self._context(ssl.PROTOCOL_TLS_CLIENT) if self.ca else None

    def grpc_server(self) -> grpc.ServerCredentials:
        roots = _pem(self.ca) if self.mutual else None
        return grpc.ssl_server_credentials([(_pem(self.key), _pem(self.cert))], roots, self.mutual)

    def grpc_channel(self) -> grpc.ChannelCredentials:
        self.client_context()  # gRPC would report a bad file only as a failed connection
        return grpc.ssl_channel_credentials(_pem(self.ca), _pem(self.key), _pem(self.cert))

    def _context(self, protocol: int) -> ssl.SSLContext:
        context = ssl.SSLContext(protocol)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        if self.ca:
            with _reading(self.ca):
                context.load_verify_locations(self.ca)
        if self.cert:
            with _reading(f"{self.cert} with {self.key}"):
                context.load_cert_chain(self.cert, self.key, password="")  # never prompts
        return context


def _among(offered: str, *tokens: str | None) -> bool:
    return any(token and hmac.compare_digest(offered.encode(), token.encode()) for token in tokens)


def _pem(path: str | None) -> bytes | None:
    return Path(path).read_bytes().removeprefix(b"\xef\xbb\xbf") if path else None


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidRequest(f"cannot load {what} for TLS, as unencrypted PEM: {error}") from None
