"""How well and how quickly a rebalance is planned."""

import time
from typing import Any

import numpy as np

from moeserve.spec.balancing import imbalance, rebalance
from moeserve.spec.holdings import Site
from moeserve.spec.model import ModelSpec
from moeserve.spec.placement import Placement
from moeserve.spec.planning import count_moves, place
from moeserve.spec.scheme import Format, Layout, Scheme
from moeserve.spec.settings import check_shard_count
from moeserve.spec.trading import STAGING

_SHARDS_PER_MACHINE = 8


def plain_model(experts: int, layers: int) -> ModelSpec:
    schemes = dict.fromkeys(range(layers), Scheme(Format.FP8_BLOCK))
    return ModelSpec("random", experts, 1, 256, 256, schemes)


def zipf_load(spec: ModelSpec, skew: float, seed: int) -> dict[int, Any]:
    """An expert's load is its rank to the power `-skew`; each layer has its own ranking."""
    rng = np.random.default_rng(seed)
    tokens = 1e7 * np.arange(1, spec.experts + 1) ** -float(skew)
    return {layer: rng.permutation(tokens) for layer in spec.layers}


def least_imbalance(sites: list[Site], copies: int, load: dict[int, Any]) -> float:
    """What no placement of one slice on `sites` can beat, however copies share their load.

    A shard's load is at least its heaviest copy's, and the slots allow only so many copies.
    """
    shares = np.concatenate([np.divide(t, np.sum(t)) * len(sites) for t in load.values()])
    slots = sum(sum(site.slots.values()) - STAGING for site in sites)
    # Entry (e, c) is expert e's load per copy with c copies; each extra slot removes the largest.
    pieces = np.divide.outer(shares[shares > copies], np.arange(copies, shares.max() + 1))
    left = np.sort(pieces, None)[::-1][max(slots - len(shares) * copies, 0) :]
    return float(left.max(initial=1))


def run(
    experts: int, layers: int, shards: int, copies: int, spare: float, skew: float
) -> dict[str, float]:
    check_shard_count(shards, 1, copies)
    spec, held = plain_model(experts, layers), experts * layers * copies
    slots = {Layout.BLOCK: max(-(-held // shards), int(held / shards * (1 + spare)))}
    sites = [Site(shard, 0, str(shard // _SHARDS_PER_MACHINE), slots) for shard in range(shards)]
    load = zipf_load(spec, skew, seed=0)
    start = time.perf_counter()
    even = place(spec, sites, copies, Placement((range(spec.intermediate),), ()))
    placed = time.perf_counter()
    balanced = rebalance(spec, sites, copies, even, load)
    return {
        "place_seconds": placed - start,
        "rebalance_seconds": time.perf_counter() - placed,
        "before": imbalance(spec, sites, even, load),
        "after": imbalance(spec, sites, balanced, load),
        "least": least_imbalance(sites, copies, load),
        "moved": count_moves(even, balanced) / held,
    }
