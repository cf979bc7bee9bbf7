"""Numbers as people read them."""

from collections.abc import Iterable
from itertools import groupby


def size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def runs(numbers: Iterable[int]) -> str:
    """`0-3, 7`."""
    groups = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in group] for _, group in groups)
    return ", ".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
