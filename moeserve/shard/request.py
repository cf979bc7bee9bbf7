"""One frame's tokens, on their way through a shard."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from moeserve.wire.frames import Body

BULK_TOKENS = 256  # a request of this many tokens is part of a prefill, and yields to decoding


class Half(IntEnum):
    """A request can take two short passes, each over about half of its experts."""

    BOTH = 0
    FIRST = 1  # its sums stay with the executor, which has room for one request's
    SECOND = 2


HALF_HASH = 40503  # 2^16 over the golden ratio; bit 15 of an id times this picks the id's half


@dataclass(slots=True, eq=False)
class Request:
    """Not frozen, which would triple the cost of making one. Its result replaces its rows."""

    layer: int
    tokens: int
    caller: int = 0
    fp8: bool = False
    body: Body = Body(0, 0, 0, 0, 0)  # noqa: RUF009
    offset: int = 0  # of its body, in the staging arena or its `desk`
    held: int = 0  # bytes of the arena, from there
    home: Any = None  # what holds its rows: either of those, NIXL's arena or a caller's window
    rows: int = 0  # their offset in `home.memory`
    desk: Any = None  # the `Window` that the shard keeps for its connection, if it lies there
    arrived: float = 0.0
    done: bool = False
    half: Half = Half.BOTH  # of its next pass
