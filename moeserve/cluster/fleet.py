"""A pool's shards, and the changes that are made to them while they serve."""

import asyncio
import pickle
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, islice
from uuid import uuid4

import numpy as np
import ray
from ray.experimental import internal_kv

from moeserve.cluster.devices import unplaceable
from moeserve.cluster.job import Experts, Job, Order, View
from moeserve.cluster.member import PREFIX, Member
from moeserve.cluster.runtime import actor_names
from moeserve.errors import Unavailable
from moeserve.spec.balancing import imbalance, rebalance
from moeserve.spec.capacity import fit
from moeserve.spec.holdings import Site
from moeserve.spec.placement import Placement, ShardPlan, split_rows
from moeserve.spec.planning import count_moves, next_step, survivors
from moeserve.spec.settings import Settings
from moeserve.wire.topology import Topology

_RECORD = b"moeserve-record"
_SWITCH_S = 0.2  # for routers to learn a placement; a later one is redirected, which costs a retry
_LOAD_WINDOW = 2_000_000  # a layer's counts are halved past this, so that old traffic fades


@dataclass(frozen=True)
class Record:
    """Kept in Ray's own store, from which the next controller takes over."""

    settings: Settings
    sites: tuple[Site, ...]
    placement: Placement
    asked: int  # the last `settings.shards` that was carried out; `scale` may have followed


class Fleet:
    """Runs on the controller's event loop, which makes one change at a time."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.spec = job.checkpoint.spec
        self.members: dict[int, Member] = {}
        self.placement = Placement(split_rows(self.spec.intermediate, job.settings.tp), ())
        self.asked = 0
        self.view: View | None = None
        self.changed = asyncio.Event()  # set, and replaced, with each new view
        self.load = {layer: np.zeros(self.spec.experts) for layer in self.spec.layers}
        self._sites: dict[int, Site] = {}
        self._unheard: set[int] = set()
        self._saving = asyncio.Lock()

    @property
    def sites(self) -> list[Site]:
        """Those of the placement, on the machines where their shards run now."""
        return [self._site(plan.shard) for plan in self.placement.shards]

    @property
    def strayed(self) -> bool:
        """All shards serve, and one has restarted on another machine, maybe beside its copies."""
        return (
            self.job.settings.copies > 1
            and all(member.address for member in self.members.values())
            and any(site != self._sites[site.shard] for site in self.sites)
        )

    async def adopt(self) -> None:
        """Take over the shards that an earlier controller left."""
        namespace = self.job.namespace
        names = await asyncio.to_thread(actor_names, namespace)
        alive = {int(name.removeprefix(PREFIX)) for name in names if name.startswith(PREFIX)}
        saved = await asyncio.to_thread(internal_kv._internal_kv_get, _RECORD, namespace=namespace)
        if saved and alive:
            record: Record = pickle.loads(saved)
            self.job = replace(self.job, settings=record.settings)
            self.placement, self.asked = record.placement, record.asked
            self._sites = {site.shard: site for site in record.sites}
        for stray in alive - self._sites.keys():  # of a change that was never committed
            await asyncio.to_thread(self._kill, stray)
        self._unheard = set(self._sites)
        self._enlist(self._sites)
        self._order(self.placement)
        self._publish()

    async def configure(self, job: Job) -> None:
        self.job = job
        for member in self.members.values():
            member.job = job
        await self.save()

    async def resize(self, shards: int) -> int:
        """Returns how many slices of experts were loaded."""
        settings = self.job.settings
        down = {shard for shard, member in self.members.items() if not member.address}
        kept = survivors(self.sites, shards // settings.tp, down)
        unused = (shard for shard in count() if shard not in self.members)
        new = self._enlist(list(islice(unused, shards - len(kept))))
        try:
            await self._wait_for_devices(new)
            devices = {member.shard: member.device for member in new if member.device}
            sites, target = await asyncio.to_thread(
                fit, self.spec, settings, self.placement, kept, devices
            )
            self._sites.update({site.shard: site for site in sites})
            if self.placement.shards:
                return await self._move(target)
            await self._commit(target)
            return 0
        finally:
            await self._dismiss_unplaced()

    async def rebalance(self) -> dict[str, float]:
        """Returns the slices loaded, and the imbalance before and after, under the same load."""
        spec, sites, current = self.spec, self.sites, self.placement
        load = {layer: counts.copy() for layer, counts in self.load.items()}
        copies = self.job.settings.copies
        target = await asyncio.to_thread(rebalance, spec, sites, copies, current, load)
        before, after = [
            round(await asyncio.to_thread(imbalance, spec, sites, placement, load), 3)
            for placement in (current, target)
        ]
        if moved := await self._move(target):
            for counts in self.load.values():
                counts[:] = 0
        return {"moved": moved, "before": before, "after": after}

    async def separate(self) -> None:
        """Move copies that share a machine apart, and nothing else."""
        sites, copies = self.sites, self.job.settings.copies
        target = await asyncio.to_thread(rebalance, self.spec, sites, copies, self.placement, {})
        await self._move(target)
        self._sites |= {site.shard: site for site in sites}

    async def disband(self) -> None:
        await asyncio.gather(*(member.remove() for member in self.members.values()))
        self.members.clear()
        namespace = self.job.namespace
        await asyncio.to_thread(internal_kv._internal_kv_del, _RECORD, namespace=namespace)

    async def save(self, placement: Placement | None = None) -> None:
        """A new `placement` comes into force only once the next controller would find it."""
        async with self._saving:
            placement = placement or self.placement
            sites = tuple(self._site(plan.shard) for plan in placement.shards)
            record = pickle.dumps(Record(self.job.settings, sites, placement, self.asked))
            await asyncio.to_thread(
                internal_kv._internal_kv_put, _RECORD, record, namespace=self.job.namespace
            )
            self.placement = placement

    async def _move(self, target: Placement) -> int:
        """Load, switch, drop; in several steps if the new copies do not all fit at once."""
        moves, copies = count_moves(self.placement, target), self.job.settings.copies
        while self.placement != target:
            sites = [self._site(shard) for shard in self.members]
            step = await asyncio.to_thread(
                next_step, self.spec, sites, copies, self.placement, target
            )
            if set(map(_key, target.shards)) <= set(map(_key, step.shards)):
                step = target  # the shards that leave are empty
            if step == self.placement:
                raise Unavailable("the shards have no free slot to move an expert through")
            try:
                await self._wait_until_settled(self._order(self.placement, step))
                self._check_serving(target)
                await self._commit(step)
            finally:
                await asyncio.sleep(_SWITCH_S)
                self._order(self.placement)
        return moves

    async def _commit(self, placement: Placement) -> None:
        first = not self.placement.shards
        await self.save(placement)
        if first:
            self._order(placement)
        self._publish()

    def _order(self, *placements: Placement) -> list[Member]:
        """Have each shard hold all that these give it; returns those that must load something."""
        shares: dict[int, dict[int, tuple[int, ...]]] = {}
        for plan in (plan for placement in placements for plan in placement.shards):
            share = shares.setdefault(plan.shard, {})
            for layer, experts in plan.experts.items():
                share[layer] = tuple(sorted({*share.get(layer, ()), *experts}))
        loading = []
        for shard, share in shares.items():
            member, site = self.members[shard], self._sites[shard]
            if not member.order or _gains(member.order.experts, share):
                loading.append(member)
            if not member.order or member.order.experts != share:
                member.order = Order(self.placement.slices[site.slice], site.slots, share)
        return loading

    async def _wait_for_devices(self, new: list[Member]) -> None:
        deadline = time.monotonic() + self.job.settings.placement_timeout
        while not all(member.device for member in new):
            if errors := [member.error for member in new if member.error]:
                raise errors[0]
            waiting = sum(member.state in ("pending", "restarting") for member in new)
            if waiting and time.monotonic() > deadline:
                settings = replace(self.job.settings, shards=len(self.members))
                raise await asyncio.to_thread(unplaceable, settings, waiting)
            await asyncio.sleep(0.05)

    async def _wait_until_settled(self, members: list[Member]) -> None:
        restarts = [member.restarts for member in members]
        while not all(member.settled for member in members):
            for member, before in zip(members, restarts, strict=True):
                report, order = member.report, member.order
                if report and order and report.error and report.taken == order.id:
                    raise type(report.error)(f"shard {member.shard}: {report.error}")
                if member.down or member.restarts != before or not report:
                    raise _given_up(member.shard)
            await asyncio.sleep(0.02)

    def _check_serving(self, target: Placement) -> None:
        """Dropping a copy is safe only if those that stay can be reached."""
        for plan in target.shards:
            if not self.members[plan.shard].address:
                raise _given_up(plan.shard)

    async def _dismiss_unplaced(self) -> None:
        placed = {plan.shard for plan in self.placement.shards}
        leaving = [self.members.pop(shard) for shard in self.members.keys() - placed]
        await asyncio.gather(*(member.remove(drain=True) for member in leaving))

    def _enlist(self, shards: Iterable[int]) -> list[Member]:
        new = {shard: Member(shard, self.job, self._on_report) for shard in shards}
        self.members.update(new)
        return list(new.values())

    def _on_report(self, member: Member) -> None:
        self._unheard.discard(member.shard)
        if not member.down and member.report:
            member.sharers = sum(
                not other.device or not member.device or other.device.node == member.device.node
                for other in self.members.values()
            )
            site = self._sites.get(member.shard)
            if site and site.slice == 0:  # every slice sees the same tokens
                for layer, routed in member.report.routed.items():
                    self.load[layer][list(routed)] += list(routed.values())
                    if self.load[layer].sum() > _LOAD_WINDOW:
                        self.load[layer] /= 2
        view = self.view
        if view and (view.unheard or view.topology.endpoints.get(member.shard) != member.address):
            self._publish()

    def _publish(self) -> None:
        addresses = (
            (plan.shard, self.members[plan.shard].address) for plan in self.placement.shards
        )
        endpoints = {shard: address for shard, address in addresses if address}
        model, fingerprint = self.job.checkpoint.files.model, self.job.fingerprint
        topology = Topology(model, fingerprint, self.spec, self.placement, endpoints)
        if self.view and (self.view.topology, self.view.unheard) == (topology, self._unheard):
            return
        self.view = View(uuid4().hex, topology, frozenset(self._unheard))
        self.changed.set()
        self.changed = asyncio.Event()

    def _site(self, shard: int) -> Site:
        device = self.members[shard].device
        return replace(self._sites[shard], machine=device.machine) if device else self._sites[shard]

    def _kill(self, shard: int) -> None:
        with suppress(ValueError):  # it has just exited by itself
            ray.kill(ray.get_actor(f"{PREFIX}{shard}", self.job.namespace))


def _given_up(shard: int) -> Unavailable:
    return Unavailable(f"shard {shard} is down, so the move was given up")


def _key(plan: ShardPlan) -> tuple[int, tuple[tuple[int, ...], ...]]:
    return plan.shard, tuple(plan.experts.values())


def _gains(before: Experts, after: Experts) -> bool:
    return any({*experts} - {*before.get(layer, ())} for layer, experts in after.items())
