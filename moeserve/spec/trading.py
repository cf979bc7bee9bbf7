"""Trading experts between shards, to even out the load of copies whose number is settled.

A load is counted in units of the mean shard's, and divides equally among an expert's copies.
"""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from moeserve.spec.holdings import Group

Shares = Mapping[int, NDArray[np.float64]]  # [E] loads, by layer

GOAL = 1.04  # the busiest shard over the mean, past which moves are worth their cost
_NEAR = 1.01  # how near to its heaviest copy's load a shard is brought
_PARTNERS = 8  # how many of the idlest shards are tried for an exchange
STAGING = 1  # slots that stay free on each shard, since a move loads before it drops


def shard_loads(held: NDArray[np.bool_], load: NDArray[np.float64]) -> NDArray[np.float64]:
    experts, shards = np.nonzero(held)
    return np.bincount(shards, (load / held.sum(1))[experts], held.shape[1]).astype(float)


def exchange(group: Group, layer: int, load: NDArray[np.float64]) -> float:
    """Relieve the busiest shard by moves and swaps, and return the highest load left."""
    pieces = load / group.held[layer].sum(1)
    shards = shard_loads(group.held[layer], load)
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


def clear_around_hot_copies(group: Group, shares: Shares) -> None:
    """With no slot left, a hot copy gets its shard to itself by barter between layers.

    The busiest shard of the worst layer gives an expert away, and takes one of another layer back.
    """
    layers = list(shares)
    pieces = np.array([shares[n] / group.held[n].sum(1) for n in layers])  # [layers, E]
    loads = np.array([shard_loads(group.held[n], shares[n]) for n in layers])  # [layers, S]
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
