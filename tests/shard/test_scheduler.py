"""The scheduler against simulated frontends and a simulated clock."""

import heapq
import random
from collections import defaultdict
from math import inf

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moeserve.shard.request import Request
from moeserve.shard.scheduler import MAX_PASS_REQUESTS, MAX_WAIT, Scheduler
from moeserve.spec.memory import MAX_PASS_TOKENS

US = 1e-6
LAYERS = 48
PASS = 250 * US  # whatever the batch, as when reading the weights takes all the time
REPLY = 30 * US  # replies leave one after the other


def simulate(away, seconds=1.0, seed=0, steps=None, tokens=None, pause=0.0, small=PASS):
    """Frontend i returns `away[i]` after each reply. Returns each one's waits for its passes."""
    rng, scheduler = random.Random(seed), Scheduler(range(LAYERS))
    steps, tokens = steps or {}, tokens or {}
    arrivals = [(rng.uniform(0, 0.01), i, rng.randrange(LAYERS)) for i in range(len(away))]
    heapq.heapify(arrivals)
    waits, now = defaultdict(list), 0.0
    while now < seconds:
        while arrivals and arrivals[0][0] <= now:
            at, caller, layer = heapq.heappop(arrivals)
            scheduler.add(Request(layer, tokens.get(caller, 32), caller, arrived=at))
        if not (batch := scheduler.take(now)):
            now = max(min(scheduler.wake_at, arrivals[0][0] if arrivals else inf), now + US)
            continue
        started, now = (
            now,
            now + (small if batch[0].tokens == 32 else PASS / 2 if batch[0].step else PASS),
        )
        scheduler.finished(batch, started, now)
        if batch[0].step:
            continue
        for place, request in enumerate(batch, 1):
            waits[request.caller].append(started - request.arrived)
            layer = (request.layer + steps.get(request.caller, 1)) % LAYERS
            back = now + place * REPLY + away[request.caller] * rng.uniform(0.9, 1.1)
            heapq.heappush(arrivals, (back + (pause if layer == 0 else 0), request.caller, layer))
    return [waits[caller] for caller in range(len(away))]


def per_pass_time(waits, seconds=1.0):
    """Requests served in the time of one pass; 1 at most without pooling."""
    return sum(map(len, waits)) * PASS / seconds


def test_a_lone_frontend_never_waits():
    assert max(simulate([180 * US])[0]) <= 1.001 * US


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("frontends", "at_least"), [(4, 1.8), (8, 3.4), (14, 4.6)])
def test_free_running_frontends_fall_into_step_and_share_fairly(frontends, at_least, seed):
    waits = simulate([180 * US] * frontends, seed=seed)
    assert per_pass_time(waits) >= at_least
    assert min(map(len, waits)) >= 0.9 * sum(map(len, waits)) / frontends


def test_frontends_stay_together_across_the_pause_between_decoding_steps():
    assert per_pass_time(simulate([180 * US] * 8, pause=0.002)) >= 3.0


def test_frontends_that_leave_the_device_idle_are_not_held_back():
    waits = simulate([5000 * US] * 4)
    assert max(map(max, waits)) <= 4 * PASS


def test_a_slow_frontend_does_not_set_the_others_pace():
    waits = simulate([180 * US] * 8 + [10_000 * US])
    assert per_pass_time(waits[:8]) >= 3.0
    assert max(waits[8]) <= MAX_WAIT + 2 * PASS


def test_callers_that_repeat_one_layer_are_served_in_turn():
    waits = simulate([10 * US] * 6, steps=dict.fromkeys(range(6), 0))
    assert max(map(max, waits)) <= 6 * PASS


def test_decoding_waits_for_one_chunk_of_a_prefill_and_the_prefill_moves_on():
    prefills = range(1, 5)
    waits = simulate(
        [180 * US] + [0] * 4, tokens=dict.fromkeys(prefills, 512), steps=dict.fromkeys(prefills, 0)
    )
    assert max(waits[0]) <= 1.01 * PASS
    assert min(map(len, waits[1:])) > 200


def test_a_prefill_fits_into_the_time_that_a_quick_frontend_is_away():
    away, tokens = [100 * US, 700 * US, 300 * US], {1: 512, 2: 512}
    waits = simulate(away, tokens=tokens, steps=dict.fromkeys(tokens, 0), small=PASS / 8)
    assert max(waits[0][100:]) <= PASS / 10
    assert min(map(len, waits[1:])) > 500


@pytest.mark.parametrize(("prefills", "away"), [(7, 100 * US), (8, 1000 * US)])
def test_a_prefill_that_meets_no_decoding_is_neither_held_nor_split(prefills, away):
    scheduler, now = Scheduler(range(LAYERS)), 0.0
    for layer, tokens in enumerate([512, 1, 1, 1, 1, 512]):
        scheduler.add(
            request := Request(layer, tokens, 7 if tokens == 1 else prefills, arrived=now)
        )
        assert scheduler.take(now) == [request] and not request.step
        scheduler.finished([request], now, now := now + tokens * US)
        now += away


@given(
    st.lists(
        st.tuples(st.integers(0, 3), st.integers(1, 512), st.integers(0, 5), st.booleans()),
        max_size=120,
    )
)
def test_every_request_that_is_not_cancelled_runs_once_in_a_pass_that_fits(calls):
    scheduler, now, wanted, ran = Scheduler(range(4)), 0.0, [], []

    def run_one():
        nonlocal now
        if batch := scheduler.take(now):
            assert len({request.layer for request in batch}) == 1
            assert len(batch) <= MAX_PASS_REQUESTS
            assert sum(request.tokens for request in batch) <= MAX_PASS_TOKENS
            scheduler.finished(batch, now, now + PASS * batch[0].tokens / 512)
            ran.extend(request for request in batch if not request.step)
        now += PASS

    for number, (layer, tokens, caller, cancelled) in enumerate(calls):
        scheduler.add(request := Request(layer, tokens, caller, arrived=now))
        if cancelled:
            scheduler.cancel(request)
        else:
            wanted.append(request)
        if number % 7 == 0:
            run_one()
    for _ in range(4 * len(calls) + int(MAX_WAIT / PASS)):
        run_one()
    assert sorted(map(id, ran)) == sorted(map(id, wanted))
    assert scheduler.queued == 0
