"""The memory that holds requests from their first byte until their reply has left."""

import torch

from moeserve.errors import Overloaded

PAGE = 32 << 10


class Arena:
    """First fit, so a light load keeps reusing the same few pages, which stay in the cache."""

    def __init__(self, size: int, device: torch.device, pinned: bool = False) -> None:
        pages = size // PAGE
        self.memory = torch.empty(pages * PAGE, dtype=torch.uint8, device=device, pin_memory=pinned)
        self.address, self.pinned = self.memory.data_ptr(), pinned
        self.used = 0  # bytes
        self._taken = bytearray(pages)

    def take(self, size: int) -> int:
        """The offset of `size` free bytes."""
        pages = -(-size // PAGE)
        first = self._taken.find(bytes(pages))
        if first < 0:
            raise Overloaded(
                f"the queue is full: requests hold {self.used} of its {len(self.memory)} bytes, "
                f"and this one needs {size}"
            )
        self._taken[first : first + pages] = b"\1" * pages
        self.used += pages * PAGE
        return first * PAGE

    def free(self, offset: int, size: int) -> None:
        first, pages = offset // PAGE, -(-size // PAGE)
        self._taken[first : first + pages] = bytes(pages)
        self.used -= pages * PAGE
