"""Memory that one connection's two ends share when they are on one machine.

Copying rows through the kernel takes most of a shard's time for a request. With a window, the GPU
reads and writes the rows where the caller put them, and the socket carries only heads and ids.
A window belongs to one connection and is never reused, so a peer that was given up on can do no
harm with it. The shard opens it through /proc, which only the same user, or root, may do.
The connection then moves to a Unix socket, on which a frame takes less than half as long.
"""

import ctypes
import fcntl
import mmap
import os
import secrets
import socket
import struct
import weakref
from contextlib import ExitStack, suppress
from typing import Self

import torch

from moeserve.v1.frames_pb2 import Hello

MAX_BYTES = 8 << 20
_PORTABLE_AND_MAPPED = 3  # flags of cudaHostRegister
_SEALS = 6  # F_SEAL_SHRINK and F_SEAL_GROW, which `fcntl` has only on Linux
_PEER = struct.Struct("iII")  # process, user, group
_MAP_FIXED = 0x10  # which Python's mmap does not offer
_unused: list[torch.Tensor] = []  # of pinned windows that nothing refers to any more


class Offer:
    """The caller's end. The shard can take it up until it is closed."""

    def __init__(self, size: int, hello: Hello) -> None:
        name = hello.window_name = secrets.token_hex(16)
        with ExitStack() as stack:
            self._listener = stack.enter_context(_unix_socket())
            self._listener.bind(_socket_name(hello))
            self._listener.listen()
            self._fd = _memory_file(name, size)
            stack.pop_all()
        hello.window_pid, hello.window_fd, hello.window_socket = os.getpid(), self._fd, True

    def map(self, pages: memoryview) -> None:
        map_over(pages, self._fd)

    def accept(self) -> socket.socket:
        """The shard's connection. Any user can connect, so others' are passed over."""
        while not _is_own_user(sock := self._listener.accept()[0]):
            sock.close()
        return sock

    def close(self) -> None:
        self._listener.close()
        os.close(self._fd)


def unpin_unused() -> None:
    """This may wait for the device, so call it only while no pass runs."""
    while _unused:
        with suppress(IndexError):  # another shard in this process may have been quicker
            memory = _unused.pop()
            torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


def call_back(hello: Hello) -> socket.socket | None:
    """A connection to the socket of a caller whose window is open, if it can be reached."""
    sock = _unix_socket()
    if hello.window_socket and not sock.connect_ex(_socket_name(hello)) and _is_own_user(sock):
        return sock
    sock.close()
    return None


def map_over(pages: memoryview, fd: int = -1) -> None:
    """Put a window in the place of these whole pages; without one, fresh private memory."""
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    kind = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS if fd < 0 else mmap.MAP_SHARED
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if call(address, len(pages), access, kind | _MAP_FIXED, fd, 0) != address:
        raise OSError(ctypes.get_errno(), "cannot map a window")


class Window:
    """The shard's end, or memory that it keeps for one connection. It takes over `fd`."""

    def __init__(self, fd: int, pinned: bool) -> None:
        self.fd = fd
        weakref.finalize(self, os.close, fd).atexit = False
        self.view = memoryview(mmap.mmap(fd, 0))
        self.memory = torch.frombuffer(self.view, dtype=torch.uint8)
        self.address, self.size = self.memory.data_ptr(), len(self.view)
        if pinned:
            runtime = torch.cuda.cudart()
            if int(runtime.cudaHostRegister(self.address, self.size, _PORTABLE_AND_MAPPED)):
                raise OSError("CUDA cannot pin the window")
            weakref.finalize(self, _unused.append, self.memory).atexit = False

    @classmethod
    def private(cls, size: int, pinned: bool) -> Self:
        return cls(_memory_file("desk", size), pinned)

    @classmethod
    def open(cls, hello: Hello, pinned: bool) -> Self:
        """Raises OSError unless `hello` names a window that the shard can use."""

        def check(path: str) -> str:
            if os.readlink(path) != f"/memfd:moeserve-{hello.window_name} (deleted)":
                raise OSError("the file is not the caller's window")
            return path

        fd = os.open(check(f"/proc/{hello.window_pid}/fd/{hello.window_fd}"), os.O_RDWR)
        try:
            # Touching a file that has shrunk would kill the shard.
            seals = fcntl.fcntl(fd, fcntl.F_GET_SEALS) & _SEALS
            size = os.stat(check(f"/proc/self/fd/{fd}")).st_size
            if seals != _SEALS or not 0 < size <= MAX_BYTES:
                raise OSError("the window is not sealed, or too large")
        except OSError:
            os.close(fd)
            raise
        return cls(fd, pinned)


def _memory_file(name: str, size: int) -> int:
    fd = os.memfd_create(f"moeserve-{name}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, _SEALS)
    except OSError:
        os.close(fd)
        raise
    return fd


def _unix_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)


def _is_own_user(sock: socket.socket) -> bool:
    _, user, _ = _PEER.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size))
    return user == os.geteuid()


def _socket_name(hello: Hello) -> str:
    return f"\0moeserve-{hello.window_name[:64]}"
