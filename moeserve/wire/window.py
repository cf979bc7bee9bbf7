"""Memory that one connection's two ends share when they are on one machine.

Copying rows through the kernel takes most of a shard's time for a request. With a window, the GPU
reads and writes the rows where the caller put them, and the socket carries only heads and ids.
A window belongs to one connection and is never reused, so a peer that was given up on can do no
harm with it. The shard opens it through /proc, which only the same user, or root, may do.
"""

import fcntl
import mmap
import os
import secrets
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from moeserve.v1.frames_pb2 import Hello

MAX_BYTES = 8 << 20
_PORTABLE_AND_MAPPED = 3  # flags of cudaHostRegister


@contextmanager
def offered(size: int, hello: Hello) -> Iterator[memoryview]:
    """The caller's end. The shard can open it until the block ends."""
    name = secrets.token_hex(16)
    fd = os.memfd_create(f"moeserve-{name}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        hello.window_pid, hello.window_fd, hello.window_name = os.getpid(), fd, name
        yield memoryview(mmap.mmap(fd, size))
    finally:
        os.close(fd)


class Window:
    """The shard's end. Raises OSError unless `hello` names a window that it can use."""

    def __init__(self, hello: Hello, pinned: bool) -> None:
        def check(path: str) -> str:
            if os.readlink(path) != f"/memfd:moeserve-{hello.window_name} (deleted)":
                raise OSError("the file is not the caller's window")
            return path

        fd = os.open(check(f"/proc/{hello.window_pid}/fd/{hello.window_fd}"), os.O_RDWR)
        try:
            self.size = os.stat(check(f"/proc/self/fd/{fd}")).st_size
            # Touching a file that has shrunk would kill the shard.
            sealed = fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
            if not sealed or not 0 < self.size <= MAX_BYTES:
                raise OSError("the window is not sealed, or too large")
            self.memory = torch.frombuffer(mmap.mmap(fd, self.size), dtype=torch.uint8)
        finally:
            os.close(fd)
        self.address = self.memory.data_ptr()
        if pinned:
            runtime = torch.cuda.cudart()
            if int(runtime.cudaHostRegister(self.address, self.size, _PORTABLE_AND_MAPPED)):
                raise OSError("CUDA cannot pin the window")
            # A running request refers to its window, so this waits for the device to be done.
            weakref.finalize(self, _unpin, self.memory).atexit = False


def _unpin(memory: torch.Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
