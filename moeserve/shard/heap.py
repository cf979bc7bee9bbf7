"""When glibc's malloc returns memory to the system. With another malloc these do nothing."""

import ctypes

_LIBC = ctypes.CDLL(None)
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters
_LARGEST_BLOCK = 32 << 20  # that glibc will take from a heap


def release_freed() -> None:
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def reuse_freed() -> None:
    """Keep up to 64 MiB, where each pass would otherwise fault its temporaries in anew."""
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_MMAP_THRESHOLD, _LARGEST_BLOCK)
        _LIBC.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_BLOCK)
