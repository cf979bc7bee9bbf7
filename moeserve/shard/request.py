"""One frame's tokens, on their way through a shard."""

from dataclasses import dataclass
from typing import Any

from moeserve.wire.frames import Body

BULK_TOKENS = 256  # a request of this many tokens is part of a prefill, and yields to decoding


@dataclass(slots=True, eq=False)
class Request:
    """Not frozen, which would triple the cost of making one. Its result replaces its rows."""

    layer: int
    tokens: int
    caller: int = 0
    fp8: bool = False
    body: Body = Body(0, 0, 0, 0, 0)  # noqa: RUF009
    offset: int = 0  # of its body, in the staging arena
    held: int = 0  # bytes, from there
    home: Any = None  # what holds its rows: that arena, NIXL's arena or a `Window`
    rows: int = 0  # their offset in `home.memory`
    arrived: float = 0.0
    done: bool = False
