"""HOST:PORT addresses, and listening on them."""

import errno
import ipaddress
import socket
from collections.abc import Callable
from typing import TypeVar

import psutil

from moeserve.errors import InvalidRequest

T = TypeVar("T")


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 1 << 16:
        raise InvalidRequest(f"address {address!r} is not HOST:PORT, such as 127.0.0.1:50051")
    return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def interface_address(name: str) -> str:
    """The address of a network interface such as `eth0`; IPv4 if it has one."""
    interfaces = psutil.net_if_addrs()
    for family in (socket.AF_INET, socket.AF_INET6):
        for entry in interfaces.get(name, ()):
            if entry.family == family and "%" not in entry.address:
                return entry.address
    raise InvalidRequest(
        f"network interface {name!r} is missing or has no address; "
        f"this machine has {', '.join(sorted(interfaces))}"
    )


def bind(host: str, ports: int | range, attempt: Callable[[int], T]) -> T:
    """`attempt(port)` on the first of `ports` that is free."""
    choices = ports if isinstance(ports, range) else range(ports, ports + 1)
    for port in choices:
        try:
            return attempt(port)
        except (OSError, OverflowError) as error:
            if getattr(error, "errno", None) != errno.EADDRINUSE:
                raise InvalidRequest(f"cannot listen on {join(host, port)}: {error}") from None
    which = f"port {ports} is" if len(choices) == 1 else f"ports {choices[0]} to {choices[-1]} are"
    raise InvalidRequest(f"{which} already in use on {host}; choose another, or 0 for any")


def listen(host: str, port: int, reuse_port: bool = False) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=1024, reuse_port=reuse_port)
