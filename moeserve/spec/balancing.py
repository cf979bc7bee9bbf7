"""Moving and copying experts so that measured load is even.

A layer takes as long as its busiest shard, so each layer is balanced on its own.
This module decides how many copies each expert gets; `trading` then packs them.
"""

import heapq
import math
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moeserve.spec.holdings import Group, Site, groups_of, placement_of
from moeserve.spec.model import ModelSpec
from moeserve.spec.placement import Placement
from moeserve.spec.planning import separate
from moeserve.spec.trading import (
    GOAL,
    STAGING,
    Shares,
    clear_around_hot_copies,
    exchange,
    shard_loads,
)

Load = Mapping[int, ArrayLike]  # [E] tokens, by layer

_SMALL_PIECE = 0.8  # a copy with less load than this packs well, and is not split further
_INCUMBENT = 1.25  # an existing copy's advantage, so that noise does not shuffle copies
_SWEEPS = 3
_SPLITS = 5


def rebalance(
    spec: ModelSpec, sites: Iterable[Site], copies: int, current: Placement, load: Load
) -> Placement:
    groups = groups_of(spec, sites, copies, current)
    for group in groups:
        for layer in spec.layers:
            separate(group, layer)
        for layout in group.sites[0].slots:
            tokens = {n: np.asarray(load[n]) for n in load if spec.layers[n].layout is layout}
            if uneven := _uneven_layers(group, tokens):
                _balance(group, uneven)
    return placement_of(groups, current.slices)


def imbalance(spec: ModelSpec, sites: Iterable[Site], placement: Placement, load: Load) -> float:
    """The busiest shard's load over the mean, in the worst layer."""
    loads = [
        shard_loads(group.held[layer], np.asarray(tokens, float))
        for group in groups_of(spec, sites, 1, placement)
        for layer, tokens in load.items()
        if np.any(tokens)
    ]
    return max((float(shards.max() / shards.mean()) for shards in loads), default=1.0)


def _uneven_layers(group: Group, tokens: Mapping[int, NDArray[np.float64]]) -> Shares:
    """The layers whose busiest shard passes the goal by more than chance would explain."""
    means = {layer: counts.sum() / len(group.sites) for layer, counts in tokens.items()}
    return {
        layer: tokens[layer] / mean
        for layer, mean in means.items()
        if mean
        and shard_loads(group.held[layer], tokens[layer] / mean).max() > GOAL + 2 / math.sqrt(mean)
    }


def _balance(group: Group, shares: Shares) -> None:
    wanted = _wanted_copies(group, shares)
    for layer in shares:
        _drop_copies(group, layer, wanted[layer])
    _add_copies(group, shares, wanted)
    uneven = shares
    for _ in range(_SWEEPS):  # one layer's moves free the slots that another's were waiting for
        uneven = {n: load for n, load in uneven.items() if exchange(group, n, load) > GOAL}
    for layer, load in uneven.items():
        _split_further(group, layer, load)
    clear_around_hot_copies(group, shares)


def _split_further(group: Group, layer: int, load: NDArray[np.float64]) -> None:
    """Pieces can be too coarse to pack. Try a few more copies, and keep them if they help."""
    held = group.held[layer]
    edited = (held, group.free[layer], group.total)
    kept, best = [array.copy() for array in edited], shard_loads(held, load).max()
    for _ in range(_SPLITS if group.free[layer].max() > STAGING else 0):
        wanted = held.sum(1)
        splittable = held[:, shard_loads(held, load).argmax()] & ~held.all(1)
        wanted[(load / wanted * splittable).argmax()] += splittable.any()
        _add_copies(group, {layer: load}, {layer: wanted})
        if (busiest := exchange(group, layer, load)) <= GOAL:
            return
        if busiest < best * 0.99:
            kept, best = [array.copy() for array in edited], busiest
    for array, old in zip(edited, kept, strict=True):
        array[:] = old


def _wanted_copies(group: Group, shares: Shares) -> dict[int, NDArray[np.int64]]:
    """Hand out the spare slots, each to the expert, of any layer, whose copies are busiest."""
    copies = group.copies
    have = {layer: group.held[layer].sum(1) for layer in shares}
    wanted = {layer: np.full(group.spec.experts, copies) for layer in shares}
    budget = (group.free[next(iter(shares))] - STAGING).clip(0).sum()
    budget += sum((counts - copies).sum() for counts in have.values())

    def claim(layer: int, expert: int) -> tuple[float, int, int]:
        count = wanted[layer][expert]
        bonus = _INCUMBENT if count < have[layer][expert] else 1
        return -shares[layer][expert] / count * bonus, layer, expert

    claims = sorted(
        claim(layer, expert)
        for layer, load in shares.items()
        for expert in np.flatnonzero(load * _INCUMBENT > _SMALL_PIECE * copies)
    )
    for spent in range(budget):
        # The second half of the slots is room for moves, unless a copy alone overloads a shard.
        if not claims or -claims[0][0] <= (_SMALL_PIECE if spent < budget / 2 else GOAL):
            break
        _, layer, expert = heapq.heappop(claims)
        wanted[layer][expert] += 1
        if wanted[layer][expert] < len(group.sites):
            heapq.heappush(claims, claim(layer, expert))
    return wanted


def _drop_copies(group: Group, layer: int, wanted: NDArray[np.int64]) -> None:
    held = group.held[layer]
    for expert in np.arange(len(held)).repeat((held.sum(1) - wanted).clip(0)):
        holders = np.flatnonzero(held[expert])
        order = np.lexsort((group.total[holders], group.neighbours(layer, expert)[holders]))
        group.drop(layer, expert, holders[order[-1]])


def _add_copies(group: Group, shares: Shares, wanted: Mapping[int, NDArray[np.int64]]) -> None:
    pieces = {layer: load / wanted[layer] for layer, load in shares.items()}
    loads = {layer: pieces[layer] @ group.held[layer] for layer in shares}
    # The most urgent go first, while every shard still has room.
    needs = sorted(
        (-load[expert] / count, layer, expert)
        for layer, load in shares.items()
        for expert in np.flatnonzero(wanted[layer] > group.copies)
        for count in range(group.held[layer][expert].sum(), wanted[layer][expert])
    )
    for _, layer, expert in needs:
        cost = np.where(group.held[layer][expert], np.inf, loads[layer])
        roomy = np.where(group.free[layer] > STAGING, cost, np.inf)
        if roomy.min() < np.inf:
            shard = int(roomy.argmin())
        elif not _evict(group, pieces, shard := int(cost.argmin())):
            continue
        group.add(layer, expert, shard)
        loads[layer][shard] += pieces[layer][expert]


def _evict(group: Group, pieces: Shares, shard: int) -> bool:
    """Free a slot by moving the shard's coldest expert to the shard with most room."""
    free = group.free[next(iter(pieces))]
    roomiest = int(free.argmax())
    if free[roomiest] <= STAGING or free[shard] < STAGING:
        return False
    choices = [
        (load[expert], layer, expert)
        for layer, load in pieces.items()
        for expert in group.movable(layer, shard, roomiest)
    ]
    if choices:
        _, layer, expert = min(choices)
        group.move(layer, expert, shard, roomiest)
    return bool(choices)
