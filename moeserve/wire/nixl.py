"""Rows that move between devices through NIXL: over RDMA or NVLink where they exist, else TCP.

Each side only ever reads from the other. So a peer that was given up on, and wakes later, cannot
write into memory that has a new use by then.
"""

import os
import threading
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch

from moeserve.errors import InvalidRequest
from moeserve.v1.frames_pb2 import Hello
from moeserve.wire.arena import Arena
from moeserve.wire.credentials import Credentials

ARENA_BYTES = 256 << 20


class Peer(NamedTuple):
    name: str
    device: int  # of its registered memory; -1 for the host


class Nixl:
    """An agent and its one registered arena. Safe to share between threads."""

    def __init__(self, device: torch.device, credentials: Credentials, loopback: bool) -> None:
        if not credentials.insecure and (credentials.ca or not loopback):
            raise InvalidRequest(
                "NIXL moves tensors outside TLS, and its own ports take no token; "
                "on a network that you trust, allow that with --insecure (insecure=True)"
            )
        if loopback:
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        try:
            from nixl import nixl_agent, nixl_agent_config
        except ImportError as error:
            raise InvalidRequest(f"{error}: pip install 'moeserve[nixl]'") from None

        self.arena = Arena(ARENA_BYTES, device)
        self._device = self.arena.memory.get_device()
        config = nixl_agent_config(enable_prog_thread=False)  # it would spin while all is idle
        self._agent = nixl_agent(f"moeserve-{uuid.uuid4().hex}", config)
        self._agent.register_memory(self.arena.memory)
        self.hello = Hello(nixl_agent=self._agent.get_agent_metadata(), nixl_device=self._device)
        self._lock = threading.RLock()
        self._connections: Counter[str] = Counter()  # by peer
        self._reads: dict[int, list[tuple[Any, Peer]]] = {}  # under way, by the region they fill
        self._retired: dict[int, int] = {}  # regions given up during a read: their sizes

    def meet(self, hello: Hello) -> Peer:
        with self._lock, _as_connection_error():
            name = self._agent.add_remote_agent(hello.nixl_agent)
            peer = Peer(name.decode() if isinstance(name, bytes) else name, hello.nixl_device)
            self._connections[peer.name] += 1
            return peer

    def part(self, peer: Peer) -> None:
        with self._lock:
            self._connections[peer.name] -= 1
            if not self._connections[peer.name]:
                del self._connections[peer.name]
                with suppress(ConnectionError), _as_connection_error():  # NIXL drops failed peers
                    self._agent.remove_remote_agent(peer.name)

    def drive(self) -> None:
        """Over TCP, a peer's read of this memory advances only while this is being called."""
        with self._lock:
            self._agent.get_new_notifs()

    def take(self, size: int) -> int:
        with self._lock:
            for region, held in list(self._retired.items()):
                del self._retired[region]
                self.free(region, held)
            return self.arena.take(size)

    def free(self, region: int, size: int) -> None:
        """A region that a read may still fill stays taken until that read has ended."""
        with self._lock:
            with suppress(ConnectionError):
                self.pending(region)
            if region in self._reads:
                self._retired[region] = size
            else:
                self.arena.free(region, size)

    def read(self, peer: Peer, address: int, region: int, offset: int, size: int) -> None:
        """Start copying from `peer` to `offset`, which lies in `region`."""
        with self._lock, _as_connection_error():
            here = self._span(self.arena.address + offset, size, self._device)
            there = self._span(address, size, peer.device)
            handle = self._agent.initialize_xfer("READ", here, there, peer.name)
            self._reads.setdefault(region, []).append((handle, peer))
            self._connections[peer.name] += 1
            self._agent.transfer(handle)

    def pending(self, region: int) -> list[Peer]:
        """The peers that are still being read into `region`. Raises if a read has failed."""
        with self._lock:
            running, failed = [], None
            for handle, peer in self._reads.pop(region, ()):
                try:
                    with _as_connection_error():
                        state = self._agent.check_xfer_state(handle)
                except ConnectionError as error:
                    state = str(error)
                if state == "PROC":
                    running.append((handle, peer))
                    continue
                with suppress(ConnectionError), _as_connection_error():
                    handle.release()
                self.part(peer)
                failed = failed if state == "DONE" else ReadFailed(peer, state)
            if running:
                self._reads[region] = running
            if failed:
                raise failed
            return [peer for _, peer in running]

    def _span(self, address: int, size: int, device: int) -> Any:
        kind = "DRAM" if device < 0 else "VRAM"
        return self._agent.get_xfer_descs([(address, size, max(device, 0))], kind)


class ReadFailed(ConnectionError):
    def __init__(self, peer: Peer, state: str) -> None:
        super().__init__(f"a read through NIXL failed: {state}")
        self.peer = peer


@contextmanager
def _as_connection_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's errors share no other base
        raise ConnectionError(f"NIXL: {error}") from None
