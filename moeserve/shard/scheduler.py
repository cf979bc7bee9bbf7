"""Which requests share the next pass.

A pass costs about the same for 32 tokens as for 256, but only requests for one layer can share it.
Decoding frontends walk through the layers in order, so one that is held for a few milliseconds is
reached by those behind it, and from then on they stay together. They are kept in just enough equal
groups to occupy the device: while one group computes, another is away doing attention.

The clock is an argument, so all of this runs in tests without a device or a socket.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from math import inf

from moeserve.shard.request import BULK_TOKENS, Request, Step
from moeserve.spec.memory import MAX_PASS_TOKENS

MAX_PASS_REQUESTS = 32
MAX_WAIT = 0.05  # seconds; a request this old goes next, in step or not
# 1 + turnaround / pass groups keep the device busy. One too few costs less than one too many.
_GROUPS_BIAS = 1.35
_STREAK = 3  # layers in order, after which a frontend counts as walking
_HOLD = 0.0005  # seconds for which a prefill leaves the device to frontends that are due back
_FORGET = 0.25  # seconds without a request


@dataclass(slots=True)
class _Frontend:
    next_layer: int = -1
    streak: int = 0
    open: int = 0  # requests queued or running
    left: float = 0.0  # when its last pass ended
    turnaround: float = 0.0  # from then until its next request, on average


def _average(mean: float, sample: float) -> float:
    # Clipped, since the pause between two decoding steps says nothing about the next layer.
    return mean + (min(sample, 2 * mean) - mean) / 8 if mean else sample


class Scheduler:
    def __init__(self, layers: Iterable[int]) -> None:
        order = sorted(layers)
        self._after = dict(zip(order, order[1:] + order[:1], strict=True))
        self._ring = order[-1] - order[0] + 1
        self._queues: dict[int, list[Request]] = {}  # by layer, never empty; all oldest first
        self._bulk: deque[Request] = deque()
        self._frontends: dict[int, _Frontend] = {}  # by caller; those that send small requests
        self._pass = 0.0  # seconds, on average
        self._bulk_pass = 0.0  # the same for one chunk of a prefill
        self._turnaround = 0.0  # over all walking frontends
        self._bulk_is_next = False
        self._hold_until = 0.0
        self._crowded_at = -inf  # when a prefill last waited for decoding, or decoding for one
        self._next_sweep = 0.0
        self.queued = 0
        self.wake_at = inf  # until then, `take` has nothing to give

    def others_decode(self, request: Request) -> bool:
        """Whether another caller has sent a small request lately."""
        return len(self._frontends) > (request.caller in self._frontends)

    def add(self, request: Request) -> None:
        self.queued += 1
        self.wake_at = 0.0
        if request.tokens >= BULK_TOKENS:
            self._bulk.append(request)
            return
        self._queues.setdefault(request.layer, []).append(request)
        frontend = self._frontends.get(request.caller)
        if frontend is None:
            frontend = self._frontends[request.caller] = _Frontend()
        if request.layer == frontend.next_layer and not frontend.open:
            frontend.streak += 1
            away = request.arrived - frontend.left
            frontend.turnaround = _average(frontend.turnaround, away)
            self._turnaround = _average(self._turnaround, away)
        else:
            frontend.streak = 0
        frontend.open += 1
        frontend.next_layer = self._after[request.layer]

    def cancel(self, request: Request) -> None:
        """Forget a request that is still queued."""
        self.queued -= 1
        self.wake_at = 0.0 if self.queued else inf
        if request.tokens >= BULK_TOKENS:
            self._bulk.remove(request)
            return
        queue = self._queues[request.layer]
        queue.remove(request)
        if not queue:
            del self._queues[request.layer]
        self._sort()
        frontend = self._frontends[request.caller]
        frontend.open -= 1
        frontend.streak = 0
        self._sweep(request.arrived)

    def take(self, now: float) -> list[Request]:
        """The next pass, or nothing yet. Call it only while no pass runs."""
        self.wake_at = inf
        batch: list[Request] = []
        bulk_is_next, self._bulk_is_next = self._bulk and self._bulk_is_next, False
        if self._queues and not bulk_is_next:
            batch = self._take_small(now)
        if self._bulk and not batch:
            # Started as frontends leave, a chunk runs while they are away. Later, they would wait.
            if bulk_is_next or now >= self._hold_until or not self.others_decode(self._bulk[0]):
                batch = self._take_bulk(now)
            else:
                self.wake_at = min(self.wake_at, self._hold_until)
        if batch:
            self.queued -= len(batch)
            self.wake_at = 0.0 if self.queued else inf
        return batch

    def finished(self, batch: list[Request], started: float, now: float) -> None:
        """A request that is left with a `step` to take is queued again."""
        bulk = (first := batch[0]).tokens >= BULK_TOKENS
        if self._queues if bulk else self._bulk:
            self._crowded_at = now
        if bulk:
            if first.step is Step.SECOND_HALF:
                first.step = Step.WHOLE
            elif first.step:
                first.step = Step(first.step + 1)
                self.add(first)
                self._bulk.rotate()  # to the front
            elif len(batch) == 1:
                self._bulk_pass = _average(self._bulk_pass, now - started)
            return
        self._pass = _average(self._pass, now - started)
        self._bulk_is_next = bool(self._bulk)
        self._hold_until = now + min(2 * self._turnaround, _HOLD)
        for request in batch:
            frontend = self._frontends[request.caller]
            frontend.open -= 1
            frontend.left = now
        self._sweep(now)

    def _sweep(self, now: float) -> None:
        if now > self._next_sweep:
            self._next_sweep = now + _FORGET
            self._frontends = {
                caller: frontend
                for caller, frontend in self._frontends.items()
                if frontend.open or now - frontend.left < _FORGET
            }

    def _take_bulk(self, now: float) -> list[Request]:
        """While anyone decodes, a prefill gets the device for one chunk at a time.

        If that takes over twice as long as others' passes, it gets it for one `Step` of a chunk.
        Steps round once more, so callers that merely take turns are spared them.
        """
        self._sweep(now)
        if self._frontends or self._bulk[0].step:
            request = self._bulk.popleft()
            long = self._bulk_pass > 2 * self._pass and now - self._crowded_at < _FORGET
            if long and not request.step and self.others_decode(request):
                request.step = Step.FETCH
            return [request]
        layer = self._bulk[0].layer
        batch = _fitting((r for r in self._bulk if r.layer == layer), MAX_PASS_REQUESTS)
        for request in batch:
            self._bulk.remove(request)
        return batch

    def _take_small(self, now: float) -> list[Request]:
        queues = self._queues
        oldest = next(iter(queues.values()))[0]
        if len(self._frontends) == 1 or now - oldest.arrived >= MAX_WAIT:
            return self._pop(oldest.layer, MAX_PASS_REQUESTS)

        # Who is due back at which layer, soon enough to be waited for.
        members = {layer: len(queue) for layer, queue in queues.items()}
        slow, wake_at = 2 * self._turnaround, oldest.arrived + MAX_WAIT
        for frontend in self._frontends.values():
            if frontend.open:
                if frontend.streak < _STREAK:  # nobody can be said to be behind it
                    return self._pop(oldest.layer, MAX_PASS_REQUESTS)
            elif frontend.streak >= _STREAK and frontend.turnaround < slow:
                late = frontend.left + 2 * frontend.turnaround
                if now < late:
                    layer = frontend.next_layer
                    members[layer] = members.get(layer, 0) + 1
                    wake_at = late if late < wake_at else wake_at

        groups = int(_GROUPS_BIAS + self._turnaround / max(self._pass, 1e-6))
        size = min(-(-sum(members.values()) // groups), MAX_PASS_REQUESTS)
        held = self._held(members, groups, size) if len(members) > 1 else ()
        self.wake_at = wake_at
        for layer, queue in queues.items():
            if layer not in held and len(queue) >= min(size, members[layer]):
                return self._pop(layer, size)
        return []

    def _held(self, members: dict[int, int], groups: int, size: int) -> list[int]:
        """The layers whose small groups wait for the small groups behind to reach them."""
        small = sorted([layer for layer, count in members.items() if count % size])
        running = max(groups - sum([count // size for count in members.values()]), 1)
        if len(small) <= running:
            return []
        # The layers form a ring. The hindmost group is the one with the widest gap behind it.
        last = max(range(len(small)), key=lambda i: (small[i] - small[i - 1]) % self._ring)
        return [layer for layer in (small[last:] + small[:last])[running:] if members[layer] < size]

    def _pop(self, layer: int, limit: int) -> list[Request]:
        queue = self._queues.pop(layer)
        if len(queue) == 1:
            return queue
        batch = _fitting(queue, limit)
        if rest := queue[len(batch) :]:
            self._queues[layer] = rest
            self._sort()
        return batch

    def _sort(self) -> None:
        self._queues = dict(sorted(self._queues.items(), key=lambda item: item[1][0].arrived))


def _fitting(requests: Iterable[Request], limit: int) -> list[Request]:
    batch: list[Request] = []
    tokens = 0
    for request in requests:
        tokens += request.tokens
        if tokens > MAX_PASS_TOKENS or len(batch) == limit:
            break
        batch.append(request)
    return batch
