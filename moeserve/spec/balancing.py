"""Moving and copying experts so that measured load is even.

A layer takes as long as its busiest shard, so each layer is balanced on its own. An expert's load
is taken to divide equally among its copies, and is counted in units of the mean shard's.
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

Load = Mapping[int, ArrayLike]  # [E] tokens, by layer
_Shares = Mapping[int, NDArray[np.float64]]  # the same, over the mean shard's

GOAL = 1.04  # the busiest shard over the mean, past which moves are worth their cost
_NEAR = 1.01  # how near to its heaviest copy's load a shard is brought
_SMALL_PIECE = 0.8  # a copy with less load than this packs well, and is not split further
_INCUMBENT = 1.25  # an existing copy's advantage, so that noise does not shuffle copies
_PARTNERS = 8  # how many of the idlest shards are tried for an exchange
_SWEEPS = 3
_SPLITS = 5
STAGING = 1  # slots that stay free on each shard, since a move loads before it drops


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
        _shard_loads(group.held[layer], np.asarray(tokens, float))
        for group in groups_of(spec, sites, 1, placement)
        for layer, tokens in load.items()
        if np.any(tokens)
    ]
    return max((float(shards.max() / shards.mean()) for shards in loads), default=1.0)


def _shard_loads(held: NDArray[np.bool_], load: NDArray[np.float64]) -> NDArray[np.float64]:
    experts, shards = np.nonzero(held)
    return np.bincount(shards, (load / held.sum(1))[experts], held.shape[1]).astype(float)


def _uneven_layers(group: Group, tokens: Mapping[int, NDArray[np.float64]]) -> _Shares:
    """The layers whose busiest shard passes the goal by more than chance would explain."""
    means = {layer: counts.sum() / len(group.sites) for layer, counts in tokens.items()}
    return {
        layer: tokens[layer] / mean
        for layer, mean in means.items()
        if mean
        and _shard_loads(group.held[layer], tokens[layer] / mean).max() > GOAL + 2 / math.sqrt(mean)
    }


def _balance(group: Group, shares: _Shares) -> None:
    wanted = _wanted_copies(group, shares)
    for layer in shares:
        _drop_copies(group, layer, wanted[layer])
    _add_copies(group, shares, wanted)
    uneven = shares
    for _ in range(_SWEEPS):  # one layer's moves free the slots that another's were waiting for
        uneven = {n: load for n, load in uneven.items() if _exchange(group, n, load) > GOAL}
    for layer, load in uneven.items():
        _split_further(group, layer, load)
    _clear_around_hot_copies(group, shares)


def _split_further(group: Group, layer: int, load: NDArray[np.float64]) -> None:
    """Pieces can be too coarse to pack. Try a few more copies, and keep them if they help."""
    held = group.held[layer]
    edited = (held, group.free[layer], group.total)
    kept, best = [array.copy() for array in edited], _shard_loads(held, load).max()
    for _ in range(_SPLITS if group.free[layer].max() > STAGING else 0):
        wanted = held.sum(1)
        splittable = held[:, _shard_loads(held, load).argmax()] & ~held.all(1)
        wanted[(load / wanted * splittable).argmax()] += splittable.any()
        _add_copies(group, {layer: load}, {layer: wanted})
        if (busiest := _exchange(group, layer, load)) <= GOAL:
            return
        if busiest < best * 0.99:
            kept, best = [array.copy() for array in edited], busiest
    for array, old in zip(edited, kept, strict=True):
        array[:] = old


def _wanted_copies(group: Group, shares: _Shares) -> dict[int, NDArray[np.int64]]:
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


def _add_copies(group: Group, shares: _Shares, wanted: Mapping[int, NDArray[np.int64]]) -> None:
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


def _evict(group: Group, pieces: _Shares, shard: int) -> bool:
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


def _exchange(group: Group, layer: int, load: NDArray[np.float64]) -> float:
    """Relieve the busiest shard by moves and swaps, and return the highest load left."""
    pieces = load / group.held[layer].sum(1)
    shards = _shard_loads(group.held[layer], load)
    goal = GOAL * max(1, pieces.max())
    while shards.max() > goal:
        busy = int(shards.argmax())
        able = np.flatnonzero((shards > 0) | (group.free[layer] > STAGING))
        for idle in able[np.argsort(shards[able])[:_PARTNERS]]:
            if passed := _trade(group, layer, pieces, busy, idle, shards[busy] - shards[idle]):
                shards[busy] -= passed
                shards[idle] += passed
                break
        else:
            break
    return float(shards.max())


def _trade(
    group: Group, layer: int, pieces: NDArray[np.float64], busy: int, idle: int, gap: float
) -> float:
    """Pass as near to half of `gap` from `busy` to `idle` as one trade can; return how much."""
    free = group.free[layer]
    giving = group.movable(layer, busy, idle)
    taking = group.movable(layer, idle, busy)
    # Column 0 gives an expert away; the others swap it, which loads two and so counts half.
    passed = pieces[giving, None] - np.append(0, pieces[taking])
    gain = passed * (gap - passed)
    gain[:, 0] *= free[idle] > STAGING
    gain[:, 1:] *= 0.5 * (min(free[busy], free[idle]) >= STAGING)
    if gain.max(initial=0) < 1e-6:
        return 0
    row, column = np.unravel_index(gain.argmax(), gain.shape)
    group.move(layer, giving.item(int(row)), busy, idle)
    if column:
        group.move(layer, taking.item(int(column) - 1), idle, busy)
    return float(passed[row, column])


def _clear_around_hot_copies(group: Group, shares: _Shares) -> None:
    """With no slot left, a hot copy gets its shard to itself by barter between layers.

    The busiest shard of the worst layer gives an expert away, and takes one of another layer back.
    """
    layers = list(shares)
    pieces = np.array([shares[n] / group.held[n].sum(1) for n in layers])  # [layers, E]
    loads = np.array([_shard_loads(group.held[n], shares[n]) for n in layers])  # [layers, S]
    floor = max(GOAL, pieces.max() * _NEAR)
    while loads.max() > floor:
        worst, busy = map(int, np.unravel_index(loads.argmax(), loads.shape))
        for idle in np.argsort(loads[worst])[:_PARTNERS].tolist():
            if moves := _barter(group, layers, pieces, loads, worst, busy, idle):
                for row, expert, source, target in moves:
                    group.move(layers[row], expert, source, target)
                    loads[row, [source, target]] += -pieces[row, expert], pieces[row, expert]
                break
        else:
            return


def _barter(
    group: Group,
    layers: list[int],
    pieces: NDArray[np.float64],
    loads: NDArray[np.float64],
    worst: int,
    busy: int,
    idle: int,
) -> list[tuple[int, int, int, int]]:
    """Two moves (row, expert, from, to) that leave both shards below the worst load, or none."""
    ceiling = loads[worst, busy] - 1e-6
    giving = group.movable(layers[worst], busy, idle)
    giving = giving[
        (pieces[worst, giving] > 1e-6) & (loads[worst, idle] + pieces[worst, giving] < ceiling)
    ]
    if not len(giving) or group.free[layers[worst]][[busy, idle]].min() < STAGING:
        return []
    gap = ceiling - loads[worst, idle]
    given = giving[abs(pieces[worst, giving] - gap / 2).argmin()]
    returns = [
        (loads[row, busy] + pieces[row, expert], row, expert)
        for row in np.argsort(loads[:, busy])[:_PARTNERS].tolist()
        for expert in group.movable(layers[row], idle, busy).tolist()
    ]
    load, row, taken = min(returns, default=(math.inf, 0, 0))
    return [(worst, given, busy, idle), (row, taken, idle, busy)] if load < ceiling else []
