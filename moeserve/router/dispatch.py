"""Which tokens go to which shard. Pure: no sockets, no clock but the one passed in."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moeserve.errors import Unavailable
from moeserve.router.batch import Batch
from moeserve.spec.text import runs
from moeserve.wire.topology import Topology

CHOICES = 12  # ways to pick among copies; 2, 3, 4 and 6 copies get exactly equal shares
_PREFERENCE = 0.8  # another choice must be this much cheaper than the preferred one
_TOKENS_PER_READ = 200  # computing this many tokens takes about as long as reading an expert


class Uncovered(Unavailable):
    """No shard that answers holds an expert that the batch needs."""


class Target(NamedTuple):
    shard: int
    address: str
    rows: range  # the slice that it holds
    seat: int  # its position among all placed shards


@dataclass(slots=True)
class Part:
    """One shard's share of a batch: rows `start` to `stop` of the dispatch."""

    target: Target
    start: int
    stop: int
    ids: bytes  # [rows, k] int16, with -1 for experts that others compute
    weights: bytes  # [rows, k] float32


@dataclass(slots=True)
class Dispatch:
    parts: list[Part]  # in the order of the shards' ids, which is the order of the sum
    rows: int
    tokens: np.ndarray | None  # [rows] each row's token; None if every part has every token


class _Layer:
    def __init__(self, topology: Topology, targets: list[Target], layer: int) -> None:
        experts, slices = topology.spec.experts, topology.placement.slices
        plans = {plan.shard: plan for plan in topology.placement.shards}
        held = np.zeros((len(slices), experts, len(targets) + 1), bool)  # the last is nobody
        for index, target in enumerate(targets):
            plan = plans[target.shard]
            held[plan.slice, list(plan.experts.get(layer, ())), index] = True
        copies = held.sum(2)  # [slices, E]
        self.missing = np.append((copies == 0).any(0), False) if not copies.all() else None
        held[:, :, -1] = copies == 0
        copies = copies.clip(1)

        # Over each run of as many choices as an expert has copies, every copy is picked once. The
        # seed is fixed so that all frontends agree, and can share passes.
        choices = CHOICES if copies.max() > 1 else 1
        turn = np.arange(choices)[:, None, None]
        shifts = np.random.RandomState(layer).randint(CHOICES, size=(choices, experts))
        picks = (turn + shifts[turn // copies, np.arange(experts)]) % copies
        holders = np.argsort(~held, axis=2, kind="stable")
        owners = holders[np.arange(len(slices))[:, None], np.arange(experts), picks]

        # masks[choice, shard, id] is the id if that shard computes it, else -1; so is the last.
        masks = np.full((choices, len(targets) + 1, experts + 1), -1, np.int16)
        masks[turn, owners, np.arange(experts)] = np.arange(experts)
        self.masks = masks[:, :-1].copy()
        self.bins = (owners + turn * (len(targets) + 1)).reshape(-1, experts).T.copy()  # [E, ...]
        # By choice, the shards that take every token, if no others take any.
        self.whole: list[list[Target] | None] = []
        for counts in (self.masks >= 0).sum(2):
            whole = [targets[index] for index in np.flatnonzero(counts == experts)]
            self.whole.append(whole if len(whole) == len(slices) else None)

    def choose(self, ids: np.ndarray, turn: int) -> int:
        """The choice of copies that leaves the busiest shard the fewest weights to read."""
        choices, shards, _ = self.masks.shape
        counts = np.bincount(ids.ravel() + 1)[1:]
        touched = counts.nonzero()[0]
        bins = self.bins.take(touched, 0)
        costs = (1 + counts.take(touched) / _TOKENS_PER_READ).repeat(bins.shape[1])
        loads = np.bincount(bins.ravel(), costs, choices * (shards + 1))
        busiest = loads.reshape(choices, -1).max(1)
        best, preferred = int(busiest.argmin()), turn % choices
        return best if busiest[best] < _PREFERENCE * busiest[preferred] else preferred


class Routes:
    """A topology, less the shards that are known to be down. Immutable but for its cache."""

    def __init__(self, topology: Topology, down: Collection[str] = ()) -> None:
        self.topology = topology
        plans = sorted(topology.placement.shards, key=lambda plan: plan.shard)
        self.seats = len(plans)
        self.targets = [
            Target(plan.shard, address, topology.placement.slices[plan.slice], seat)
            for seat, plan in enumerate(plans)
            if (address := topology.endpoints.get(plan.shard)) and address not in down
        ]
        self._layers: dict[int, _Layer] = {}

    def dispatch(self, batch: Batch, turn: int) -> Dispatch:
        """Frontends that pass the same `turn` prefer the same copies."""
        table, ids = self._layers.get(batch.layer) or self._layer(batch.layer), batch.ids
        if table.missing is not None and table.missing.take(ids).any():
            raise self._uncovered(batch, table.missing)
        choice = table.choose(ids, turn) if len(table.masks) > 1 else 0
        parts, start = [], 0
        if (whole := table.whole[choice]) and not batch.padded:
            short, weights = ids.astype(np.int16).tobytes(), batch.weights.tobytes()
            for target in whole:
                parts.append(Part(target, start, start := start + len(ids), short, weights))
            return Dispatch(parts, start, None)

        masked = table.masks[choice].take(ids.T, 1)  # [shards, k, T]
        shards, tokens = (np.maximum.reduce(masked, 1) >= 0).nonzero()
        short = masked[shards, :, tokens].tobytes()
        weights, k = batch.weights.take(tokens, 0).tobytes(), ids.shape[1]
        for target, count in zip(self.targets, np.bincount(shards).tolist(), strict=False):
            if count:
                first, last = 2 * k * start, 2 * k * (start + count)
                routing = short[first:last], weights[2 * first : 2 * last]
                parts.append(Part(target, start, start := start + count, *routing))
        return Dispatch(parts, start, tokens)

    def covers(self, batch: Batch) -> bool:
        missing = self._layer(batch.layer).missing
        return missing is None or not missing.take(batch.ids).any()

    def _layer(self, layer: int) -> _Layer:
        if (table := self._layers.get(layer)) is None:
            table = self._layers[layer] = _Layer(self.topology, self.targets, layer)
        return table

    def _uncovered(self, batch: Batch, missing: np.ndarray) -> Uncovered:
        experts = set(batch.ids[missing.take(batch.ids)].tolist())
        up = {target.shard for target in self.targets}
        down = [
            f"shard {plan.shard}"
            for plan in self.topology.placement.shards
            if plan.shard not in up and experts.intersection(plan.experts.get(batch.layer, ()))
        ]
        return Uncovered(
            f"experts {runs(sorted(experts)[:32])} of layer {batch.layer} are uncovered: "
            + (f"no answer from {', '.join(down[:8])}" if down else "no shard holds them")
        )
