"""A placement as arrays, which the planners edit."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moeserve.spec.model import ModelSpec
from moeserve.spec.placement import Placement, ShardPlan
from moeserve.spec.scheme import Layout


@dataclass(frozen=True)
class Site:
    """What planning knows of a shard."""

    shard: int
    slice: int
    machine: str
    slots: Mapping[Layout, int]  # (layer, expert) pairs that it has room for


class Group:
    """The S shards that hold one slice. Here a shard is an index into `sites`."""

    def __init__(
        self, spec: ModelSpec, sites: Sequence[Site], copies: int, placement: Placement
    ) -> None:
        self.copies = copies
        self.spec = spec
        self.sites = sites
        _, self.machines = np.unique([site.machine for site in sites], return_inverse=True)  # [S]
        self.machine_count = int(self.machines.max()) + 1
        self._on_machine = np.eye(self.machine_count, dtype=np.float32)[self.machines]
        self.held = {layer: np.zeros((spec.experts, len(sites)), bool) for layer in spec.layers}
        self.total = np.zeros(len(sites), int)  # [S] experts over all layers
        free = {
            layout: np.array([site.slots[layout] for site in sites]) for layout in sites[0].slots
        }
        # Layers of one layout share one [S] array, as they share the slots.
        self.free = {layer: free[scheme.layout] for layer, scheme in spec.layers.items()}

        plans = {plan.shard: plan.experts for plan in placement.shards}
        for layer, held in self.held.items():  # [E, S]
            shares = [plans.get(site.shard, {}).get(layer, ()) for site in sites]
            counts = np.array([len(share) for share in shares])
            held[[e for share in shares for e in share], np.arange(len(sites)).repeat(counts)] = 1
            self.free[layer] -= counts
            self.total += counts

    def add(self, layer: int, expert: int, shard: int) -> None:
        self.held[layer][expert, shard] = True
        self.free[layer][shard] -= 1
        self.total[shard] += 1

    def drop(self, layer: int, expert: int, shard: int) -> None:
        self.held[layer][expert, shard] = False
        self.free[layer][shard] += 1
        self.total[shard] -= 1

    def move(self, layer: int, expert: int, source: int, target: int) -> None:
        self.drop(layer, expert, source)
        self.add(layer, expert, target)

    def neighbours(self, layer: int, expert: int) -> NDArray[np.int64]:
        """[S] copies of the expert on each shard's machine."""
        machines = self.machines[self.held[layer][expert]]
        return np.bincount(machines, minlength=self.machine_count)[self.machines]

    def movable(self, layer: int, source: int, target: int) -> NDArray[np.int64]:
        """The experts of `source` that can go to `target` and stay on enough machines."""
        experts = np.flatnonzero(self.held[layer][:, source] & ~self.held[layer][:, target])
        here, there = self.machines[source], self.machines[target]
        if self.copies == 1 or here == there:
            return experts
        spread = self.held[layer][experts] @ self._on_machine  # [experts, machines]
        narrows = (spread[:, here] == 1) & (spread[:, there] > 0)
        return experts[~narrows | (np.count_nonzero(spread, 1) > self.copies)]

    def plans(self) -> list[ShardPlan]:
        shares: list[dict[int, tuple[int, ...]]] = [{} for _ in self.sites]
        for layer, held in self.held.items():
            experts = np.nonzero(held.T)[1].tolist()
            start = 0
            for share, stop in zip(shares, held.sum(0).cumsum().tolist(), strict=True):
                share[layer], start = tuple(experts[start:stop]), stop
        return [
            ShardPlan(site.shard, site.slice, share)
            for site, share in zip(self.sites, shares, strict=True)
        ]


def groups_of(
    spec: ModelSpec, sites: Iterable[Site], copies: int, placement: Placement
) -> list[Group]:
    ordered = sorted(sites, key=lambda site: site.shard)
    return [
        Group(spec, [site for site in ordered if site.slice == index], copies, placement)
        for index in range(len(placement.slices))
    ]


def placement_of(groups: Iterable[Group], slices: tuple[range, ...]) -> Placement:
    plans = (plan for group in groups for plan in group.plans())
    return Placement(slices, tuple(sorted(plans, key=lambda plan: plan.shard)))
