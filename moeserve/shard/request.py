"""One frame's tokens, on their way through a shard."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from moeserve.wire.frames import Body

BULK_TOKENS = 256  # a request of this many tokens is part of a prefill, and yields to decoding


class Step(IntEnum):
    """A request takes one pass, or three short ones. The executor has room for one such request."""

    WHOLE = 0
    FETCH = 1  # its rows go to the device
    FIRST_HALF = 2  # of its experts; the sums stay on the device
    SECOND_HALF = 3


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
    step: Step = Step.WHOLE  # of its next pass
