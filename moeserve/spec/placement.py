"""Which shard holds which slice of which expert."""

from collections.abc import Mapping
from dataclasses import dataclass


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
