"""Which shard holds which slice of which expert."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from moeserve.errors import InvalidRequest
from moeserve.spec.scheme import BLOCK


@dataclass(frozen=True)
class ShardPlan:
    """One shard's share: the same slice of each of its experts."""

    shard: int  # an id that stays the same across restarts and moves
    slice: int  # an index into `Placement.slices`
    experts: Mapping[int, tuple[int, ...]]  # by layer


@dataclass(frozen=True)
class Placement:
    """An expert's output is the sum over its slices, each from any one shard that holds it."""

    slices: tuple[range, ...]  # rows of the intermediate dimension, cut on block edges
    shards: tuple[ShardPlan, ...]


def split_rows(intermediate: int, tp: int) -> tuple[range, ...]:
    """Cut an expert's rows into `tp` slices on block edges: widest first, the last maybe ragged."""
    blocks = -(-intermediate // BLOCK)
    if not 1 <= tp <= blocks:
        raise InvalidRequest(
            f"--tp {tp} cannot split {blocks} blocks of {BLOCK} rows; use 1 to {blocks}, "
            "and a multiple of it for --shards"
        )
    each, extra = divmod(blocks, tp)
    edges = [min((each * i + min(i, extra)) * BLOCK, intermediate) for i in range(tp + 1)]
    return tuple(range(start, stop) for start, stop in pairwise(edges))
