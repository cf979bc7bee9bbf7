"""Fitting new shards into the memory of the devices that they landed on."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from moeserve.errors import InvalidRequest
from moeserve.spec.holdings import Site
from moeserve.spec.memory import count_slots, shard_bytes
from moeserve.spec.model import ModelSpec
from moeserve.spec.placement import Placement, ShardPlan
from moeserve.spec.planning import NoRoom, assign_slices, place
from moeserve.spec.scheme import Layout
from moeserve.spec.settings import Settings
from moeserve.spec.text import runs, size

_PROCESS_BYTES = 320 << 20  # of host memory, for a shard that holds nothing yet
_UNASKED = 0.8  # of a shard's share of a device, the most that slots nobody asked for may fill


@dataclass(frozen=True)
class Device:
    """Where a shard runs."""

    node: str  # the Ray node's address
    node_id: str
    machine: str  # several Ray nodes can share one
    name: str  # "cpu", or "cuda:N" as the node numbers its GPUs
    free_bytes: int  # before the shard loaded anything

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]


def fit(
    spec: ModelSpec,
    settings: Settings,
    current: Placement,
    kept: Sequence[Site],
    new: Mapping[int, Device],
) -> tuple[list[Site], Placement]:
    """The sites of the `new` shards, and a placement on those and the `kept` ones."""
    slices = assign_slices({s: d.machine for s, d in new.items()}, settings.tp, kept)
    widths = {shard: len(current.slices[index]) for shard, index in slices.items()}
    sharers = defaultdict(list)
    for shard, device in new.items():
        sharers[device.node_id, device.name].append(shard)
    tenancies = [_Tenancy(spec, {s: (new[s], widths[s]) for s in ids}) for ids in sharers.values()]

    sites = [
        Site(shard, slices[shard], new[shard].machine, tenancy.slots(1))
        for tenancy in tenancies
        for shard in tenancy.shards
    ]
    try:
        placement = place(spec, [*kept, *sites], settings.copies, current)
    except NoRoom:
        if not new:
            raise
        even = settings.copies * settings.tp / (len(kept) + len(new))
        raise min(tenancies, key=lambda tenancy: tenancy.room(1)).too_small(even) from None

    plans = {plan.shard: plan for plan in placement.shards}
    tenancy_of = {shard: tenancy for tenancy in tenancies for shard in tenancy.shards}
    return [
        replace(site, slots=_arena(settings, plans[site.shard], tenancy_of[site.shard]))
        for site in sites
    ], placement


def check_total(spec: ModelSpec, settings: Settings, available: int, where: str) -> None:
    """A quick refusal, before a download, of a model that no placement could fit."""
    needed = settings.copies * shard_bytes(
        spec, spec.intermediate, _slots(spec, 1), settings.device
    )
    if needed > available:
        raise InvalidRequest(
            f"the model is too big for this machine: "
            f"the experts need {size(needed)} with --copies {settings.copies}, and {where} "
            f"is {size(available)}; use --ray-address with a larger cluster"
        )


def check_processes(shards: int, available: float, where: str) -> None:
    """Ray would start CPU shards until a mistyped count had taken all of a machine's memory."""
    if (needed := shards * _PROCESS_BYTES) > available:
        raise InvalidRequest(
            f"--shards {shards} needs {size(needed)} for the processes alone, "
            f"and {where} is {size(int(available))}; use fewer"
        )


@dataclass(frozen=True)
class _Tenancy:
    """The new shards of one device, each with the width of its slice."""

    spec: ModelSpec
    shards: Mapping[int, tuple[Device, int]]

    @property
    def device(self) -> Device:
        return min((device for device, _ in self.shards.values()), key=lambda d: d.free_bytes)

    def needs(self, slots: Mapping[Layout, int]) -> int:
        widths = (width for _, width in self.shards.values())
        return sum(shard_bytes(self.spec, width, slots, self.device.kind) for width in widths)

    def room(self, share: float) -> float:
        """The fraction of all experts that each shard can hold in `share` of the memory."""
        fixed = self.needs({})
        return (self.device.free_bytes * share - fixed) / (self.needs(_slots(self.spec, 1)) - fixed)

    def slots(self, share: float) -> dict[Layout, int]:
        return _slots(self.spec, max(0, self.room(share)))

    def too_small(self, fraction: float) -> InvalidRequest:
        whole = _slots(self.spec, 1)
        needed = self.needs({layout: math.ceil(n * fraction) for layout, n in whole.items()})
        device = self.device
        who = (
            f"shards {runs(sorted(self.shards))} need" if len(self.shards) > 1 else "a shard needs"
        )
        return InvalidRequest(
            f"the model is too big for the devices: {who} {size(needed)} of {device.name} on "
            f"{device.node}, which has {size(device.free_bytes)} free; "
            "use more or larger devices, or fewer --copies"
        )


def _arena(settings: Settings, plan: ShardPlan, tenancy: _Tenancy) -> dict[Layout, int]:
    """What the shard holds, its spare slots, and one more to stage a move in."""
    held = count_slots(tenancy.spec, plan.experts)
    if settings.spare is None:
        share = (settings.gpus_per_shard or 1) * len(tenancy.shards)
        wanted = tenancy.slots(_UNASKED * min(1, share))
    else:
        wanted = {
            layout: math.ceil(round(n * (1 + settings.spare), 6)) for layout, n in held.items()
        }
    most = tenancy.slots(1)
    return {layout: min(most[layout], max(n, wanted[layout]) + 1) for layout, n in held.items()}


def _slots(spec: ModelSpec, fraction: float) -> dict[Layout, int]:
    """That fraction of every expert's slots; at most all of them, and the one for staging."""
    layers = Counter(scheme.layout for scheme in spec.layers.values())
    return {
        layout: min(int(n * spec.experts * fraction), n * spec.experts + 1)
        for layout, n in layers.items()
    }
