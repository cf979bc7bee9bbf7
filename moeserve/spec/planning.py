"""Spreading experts evenly over shards, and getting from one placement to another."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from math import gcd

import numpy as np

from moeserve.errors import InvalidRequest
from moeserve.spec.holdings import Group, Site, groups_of, placement_of
from moeserve.spec.model import ModelSpec
from moeserve.spec.placement import Placement

_RANK = 1 << 24  # above any count of slots, so that one number can hold three sort keys


class NoRoom(InvalidRequest):
    """The shards have too few slots for the experts."""


def assign_slices(machines: Mapping[int, str], tp: int, kept: Sequence[Site]) -> dict[int, int]:
    """A slice for each new shard, so that every slice gets as many shards, on many machines."""
    each = (len(machines) + len(kept)) // tp
    sizes = Counter(site.slice for site in kept)
    local = Counter((site.slice, site.machine) for site in kept)
    slices = {}
    for machine, shard in sorted((machine, shard) for shard, machine in machines.items()):
        _, _, index = min((local[i, machine], sizes[i], i) for i in range(tp) if sizes[i] < each)
        slices[shard] = index
        sizes[index] += 1
        local[index, machine] += 1
    return slices


def survivors(sites: Iterable[Site], each: int, down: Collection[int]) -> list[Site]:
    """`each` shards of every slice: working ones first, then those that cover most machines."""
    seen: Counter[tuple[int, str]] = Counter()
    ranked: dict[int, list[tuple[bool, int, int, Site]]] = {}
    for site in sorted(sites, key=lambda site: (site.shard in down, site.shard)):
        seen[site.slice, site.machine] += 1
        rank = (site.shard in down, seen[site.slice, site.machine], site.shard, site)
        ranked.setdefault(site.slice, []).append(rank)
    return [rank[-1] for ranks in ranked.values() for rank in sorted(ranks)[:each]]


def place(spec: ModelSpec, sites: Iterable[Site], copies: int, current: Placement) -> Placement:
    """Every slice of every expert `copies` times, evenly on `sites`, with few moves.

    The extra copies of hot experts are not kept: their slots may be needed, and the load that
    earned them was spread over other shards.
    """
    groups = groups_of(spec, sites, copies, current)
    for group in groups:
        for layer in spec.layers:
            _trim(group, layer)
        for layer in spec.layers:
            _fill(group, layer)
            separate(group, layer)
            _level(group, layer, across_layers=False)
        for layer in spec.layers:
            _level(group, layer, across_layers=True)
    return placement_of(groups, current.slices)


def separate(group: Group, layer: int) -> None:
    """Move copies that share a machine to one that has none, where there is room."""
    held, wanted = group.held[layer], min(group.copies, group.machine_count)
    if wanted == 1:
        return
    experts, shards = np.nonzero(held)
    pairs = np.unique(experts * group.machine_count + group.machines[shards])
    lacking = wanted - np.bincount(pairs // group.machine_count, minlength=len(held))
    for expert in np.arange(len(held)).repeat(lacking.clip(0)):
        neighbours = group.neighbours(layer, expert)
        targets = np.flatnonzero((neighbours == 0) & (group.free[layer] > 1))
        if len(targets):
            sources = np.flatnonzero(held[expert] & (neighbours > 1))
            source = sources[group.total[sources].argmax()]
            group.move(layer, expert, source, targets[group.total[targets].argmin()])


def _trim(group: Group, layer: int) -> None:
    held = group.held[layer]
    for expert in np.arange(len(held)).repeat((held.sum(1) - group.copies).clip(0)):
        crowding = group.neighbours(layer, expert) * _RANK + group.total
        group.drop(layer, expert, int((crowding * held[expert]).argmax()))


def _fill(group: Group, layer: int) -> None:
    held = group.held[layer]
    counts = held.sum(0)
    # Shards take turns. In this order each gets a run of neighbours, which lie together on disk.
    runs = np.array_split(np.arange(len(held)), len(counts) // gcd(len(counts), group.copies))
    order = np.concatenate([np.arange(len(run)) for run in runs]).argsort(kind="stable")
    for expert in order.repeat(group.copies - held.sum(1)[order]):
        cost = counts * _RANK + group.total
        if group.copies > 1:
            cost += group.neighbours(layer, expert) * _RANK**2
        usable = np.flatnonzero(~held[expert] & (group.free[layer] > 0))
        if not len(usable):
            raise _no_room(group, layer)
        shard = usable[cost[usable].argmin()]
        group.add(layer, expert, shard)
        counts[shard] += 1


def _no_room(group: Group, layer: int) -> NoRoom:
    layout = group.spec.layers[layer].layout
    layers = sum(scheme.layout is layout for scheme in group.spec.layers.values())
    needed = layers * group.spec.experts * group.copies
    return NoRoom(
        f"slice {group.sites[0].slice} needs {needed} expert slots, "
        f"with copies on different shards, and its {len(group.sites)} shard(s) would have "
        f"{sum(site.slots[layout] for site in group.sites)}; use more shards, or a larger --spare"
    )


def _level(group: Group, layer: int, across_layers: bool) -> None:
    """Even out the layer's counts. Where they cannot be equal, the totals decide who has more."""
    counts = group.held[layer].sum(0)
    done = np.zeros(len(counts), bool)
    while len(targets := np.flatnonzero(~done & (group.free[layer] > 1))):
        fullness = counts * _RANK + group.total
        target = targets[fullness[targets].argmin()]
        fuller = counts > counts[target] + 1
        if across_layers:
            fuller |= (counts > counts[target]) & (group.total > group.total[target] + 1)
        if not fuller.any():
            return
        for source in np.argsort(-fullness * fuller)[: fuller.sum()]:
            if len(experts := group.movable(layer, source, target)):
                group.move(layer, experts[-1], source, target)
                counts[source] -= 1
                counts[target] += 1
                break
        else:
            done[target] = True


def next_step(
    spec: ModelSpec, sites: Sequence[Site], copies: int, current: Placement, target: Placement
) -> Placement:
    """The placement nearest to `target` whose new copies fit beside the current ones.

    `sites` has the shards of both. An expert loses a copy only when it has more than the target
    gives it. Steps cannot get stuck, since the planners leave a slot free on a shard that both
    gains and loses.
    """
    groups = groups_of(spec, sites, copies, current)
    for group, goal in zip(groups, groups_of(spec, sites, copies, target), strict=True):
        for layer, held in group.held.items():
            for expert, shard in np.argwhere(goal.held[layer] & ~held):
                if group.free[layer][shard] > 0:
                    group.add(layer, expert, shard)
        for layer, held in group.held.items():
            surplus = held.sum(1) - goal.held[layer].sum(1)
            for expert, shard in np.argwhere(held & ~goal.held[layer]):
                if surplus[expert] > 0:
                    group.drop(layer, expert, shard)
                    surplus[expert] -= 1
    return placement_of(groups, current.slices)


def count_moves(current: Placement, target: Placement) -> int:
    """How many slices of experts must be loaded to get from one to the other."""
    before = {plan.shard: plan.experts for plan in current.shards}
    return sum(
        len(set(experts).difference(before.get(plan.shard, {}).get(layer, ())))
        for plan in target.shards
        for layer, experts in plan.experts.items()
    )
