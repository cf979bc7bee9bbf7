"""The memory that a GPU and its relay share."""

import mmap
import os
from dataclasses import dataclass

import torch
from torch import Tensor

# Indexes of the 32-bit control words. The two directions have a cache line each.
REQUEST, LAYER, TOKENS = 0, 1, 2
# The GPU waits on these two as one 64-bit word, and only ever clears the first.
REPLY, FAILED = 16, 17


@dataclass(frozen=True)
class Capacity:
    tokens: int
    hidden: int
    top_k: int


class Mailbox:
    """Room for one call, in the memory file `fd`."""

    def __init__(self, fd: int, capacity: Capacity) -> None:
        shapes = [
            (capacity.hidden, torch.bfloat16),
            (capacity.top_k, torch.int32),
            (capacity.top_k, torch.float32),
            (capacity.hidden, torch.bfloat16),
        ]
        starts = [mmap.PAGESIZE]
        for width, dtype in shapes:
            pages = -(-capacity.tokens * width * dtype.itemsize // mmap.PAGESIZE)
            starts.append(starts[-1] + pages * mmap.PAGESIZE)
        self.size = starts.pop()
        os.ftruncate(fd, self.size)
        memory = mmap.mmap(fd, self.size)

        self.words = memoryview(memory).cast("i")
        self.control = torch.frombuffer(memory, dtype=torch.int32, count=FAILED + 1)
        self.hidden, self.ids, self.weights, self.out = (
            torch.frombuffer(memory, dtype=dtype, count=capacity.tokens * width, offset=start).view(
                -1, width
            )
            for (width, dtype), start in zip(shapes, starts, strict=True)
        )

    def rows(self, tokens: int) -> tuple[Tensor, ...]:
        return tuple(x[:tokens] for x in (self.hidden, self.ids, self.weights, self.out))

    def fail(self) -> None:
        """Release this wait and all later ones. The GPU then stops instead of reading `out`."""
        self.words[FAILED] = 1
