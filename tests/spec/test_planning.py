import math
from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moeserve import InvalidRequest
from moeserve.bench.planner import least_imbalance, plain_model, zipf_load
from moeserve.spec.balancing import imbalance, rebalance
from moeserve.spec.holdings import Site
from moeserve.spec.placement import Placement, split_rows
from moeserve.spec.planning import assign_slices, count_moves, next_step, place, survivors
from moeserve.spec.scheme import Layout

EMPTY = Placement((range(256),), ())


def sites_on(machines, slots=10**6):
    return [Site(i, 0, str(machine), {Layout.BLOCK: slots}) for i, machine in enumerate(machines)]


def holders(placement):
    found = defaultdict(list)
    for plan in placement.shards:
        for layer, experts in plan.experts.items():
            for expert in experts:
                found[plan.slice, layer, expert].append(plan.shard)
    return found


def totals(placement):
    return [sum(map(len, plan.experts.values())) for plan in placement.shards]


@given(st.integers(1, 20_000), st.integers(1, 16))
def test_slices_cover_every_row_and_start_on_block_edges(rows, tp):
    tp = min(tp, math.ceil(rows / 128))
    slices = split_rows(rows, tp)
    blocks = [math.ceil(len(piece) / 128) for piece in slices]
    assert [row for piece in slices for row in piece] == list(range(rows))
    assert all(piece.start % 128 == 0 for piece in slices)
    assert len(slices) == tp
    assert max(blocks) - min(blocks) <= 1 <= min(blocks)


def test_an_even_split_that_would_cut_a_block_is_made_uneven():
    assert split_rows(384, 2) == (range(256), range(256, 384))
    assert [len(piece) for piece in split_rows(1536, 8)] == [256] * 4 + [128] * 4


def test_more_slices_than_blocks_are_refused_with_the_counts_that_work():
    with pytest.raises(
        InvalidRequest, match="--tp 8 cannot split 6 blocks of 128 rows; use 1 to 6"
    ):
        split_rows(768, 8)


@given(
    st.integers(1, 40),
    st.integers(1, 4),
    st.integers(1, 3),
    st.lists(st.lists(st.integers(0, 3), min_size=3, max_size=9), min_size=1, max_size=3),
)
def test_every_expert_has_its_copies_on_different_machines(experts, layers, copies, clusters):
    spec, placement = plain_model(experts, layers), EMPTY
    for machines in clusters:
        placement = place(spec, sites_on(machines), copies, placement)
        found = holders(placement)
        assert len(found) == experts * layers
        for shards in found.values():
            assert len(set(shards)) == len(shards) == copies
            assert len({machines[s] for s in shards}) == min(copies, len(set(machines)))


@given(st.integers(1, 40), st.integers(1, 6), st.integers(2, 12), st.integers(1, 2))
def test_shards_get_equal_shares_even_with_no_slot_to_spare(experts, layers, shards, copies):
    slots = math.ceil(experts * layers * copies / shards)
    placement = place(plain_model(experts, layers), sites_on([0] * shards, slots), copies, EMPTY)
    assert max(totals(placement)) <= slots
    for layer in range(layers):
        counts = [len(plan.experts[layer]) for plan in placement.shards]
        assert max(counts) - min(counts) <= 1


def test_scaling_moves_only_what_the_new_shard_gains_or_the_old_one_held():
    spec = plain_model(60, 3)
    four = place(spec, sites_on(range(4)), 1, EMPTY)
    five = place(spec, sites_on(range(5)), 1, four)
    again = place(spec, sites_on(range(4)), 1, five)
    assert totals(five) == [36] * 5
    assert totals(again) == [45] * 4
    assert count_moves(four, five) == count_moves(five, again) == 36


def test_new_shards_get_experts_when_a_layer_has_too_few_to_go_round():
    spec = plain_model(4, 6)
    grown = place(spec, sites_on(range(8)), 1, place(spec, sites_on(range(4)), 1, EMPTY))
    assert totals(grown) == [3] * 8


def test_too_few_slots_are_refused_with_both_numbers():
    with pytest.raises(InvalidRequest, match=r"needs 16 expert slots.* would have 14"):
        place(plain_model(8, 2), sites_on([0, 1], slots=7), 1, EMPTY)


def test_each_slice_is_spread_over_the_machines():
    machines = dict(enumerate("abbacc"))
    slices = assign_slices(machines, 2, [])
    assert set(Counter((slices[s], machines[s]) for s in machines).values()) == {1}


def test_scaling_down_removes_dead_shards_first_and_keeps_machines():
    sites = sites_on("aabb")
    assert {site.shard for site in survivors(sites, 2, ())} == {0, 2}
    assert {site.shard for site in survivors(sites, 2, {0})} == {1, 2}


@pytest.mark.parametrize("exponent", [0.6, 1.0, 1.5])
@pytest.mark.parametrize(("experts", "layers", "copies"), [(128, 48, 1), (256, 4, 1), (64, 8, 2)])
def test_zipf_load_on_8_shards_with_a_tenth_spare_ends_near_the_mean(
    experts, layers, copies, exponent
):
    spec = plain_model(experts, layers)
    sites = sites_on([0, 0, 1, 1, 2, 2, 3, 3], int(experts * layers * copies / 8 * 1.1))
    placement = place(spec, sites, copies, EMPTY)
    for seed in range(3):  # the hot experts change, and their copies must follow
        load = zipf_load(spec, exponent, seed)
        assert imbalance(spec, sites, placement, load) > 1.1
        placement = rebalance(spec, sites, copies, placement, load)
        assert imbalance(spec, sites, placement, load) <= 1.1


@pytest.mark.parametrize(
    ("exponent", "least"), [(0.6, 1), (1.0, 1), (1.2, 1.124), (1.5, 1.250), (2.0, 1.652)]
)
def test_few_experts_end_near_the_mean_or_at_the_least_that_the_slots_allow(exponent, least):
    spec, sites = plain_model(32, 24), sites_on([0, 0, 1, 1, 2, 2, 3, 3], int(32 * 24 / 8 * 1.1))
    placement = place(spec, sites, 1, EMPTY)
    for seed in range(3):
        load = zipf_load(spec, exponent, seed)
        assert least_imbalance(sites, 1, load) == pytest.approx(least, abs=0.003)
        placement = rebalance(spec, sites, 1, placement, load)
        assert least - 0.003 <= imbalance(spec, sites, placement, load) <= max(1.1, 1.02 * least)


def test_the_least_imbalance_counts_the_copies_that_fit():
    load = {0: np.array([12.0, 2, 1, 1])}  # on four shards, the first is three shards' load
    sites = [sites_on(range(4), slots) for slots in (2, 3)]
    one_extra = [*sites[0][:3], sites[1][3]]
    assert [least_imbalance(each, 1, load) for each in (sites[0], one_extra, sites[1])] == [
        3,
        1.5,
        1,
    ]


def test_a_large_pool_is_balanced_with_few_moves():
    spec, sites = plain_model(384, 60), sites_on([i // 8 for i in range(256)], 99)
    before, load = place(spec, sites, 1, EMPTY), zipf_load(spec, 1.0, 0)
    after = rebalance(spec, sites, 1, before, load)
    assert imbalance(spec, sites, after, load) < imbalance(spec, sites, before, load) / 5
    assert count_moves(before, after) < 0.2 * 384 * 60


def test_even_or_barely_measured_load_moves_nothing():
    spec, sites = plain_model(32, 2), sites_on(range(4))
    placement = place(spec, sites, 1, EMPTY)
    for load in ({}, {0: np.full(32, 1e6)}, {0: np.eye(32)[0]}):
        assert rebalance(spec, sites, 1, placement, load) == placement


def test_rebalancing_separates_copies_that_a_restart_put_on_one_machine():
    spec = plain_model(12, 2)
    placement = place(spec, sites_on("abc"), 2, EMPTY)
    mended = rebalance(spec, sites_on("aba"), 2, placement, {})
    assert all(1 in shards and len(shards) == 2 for shards in holders(mended).values())


@given(st.integers(4, 40), st.integers(2, 6), st.integers(1, 2), st.integers(0, 5), st.integers(0))
def test_steps_reach_the_target_within_the_slots_and_uncover_nothing(
    experts, shards, copies, spare, seed
):
    spec, slots = plain_model(experts, 3), math.ceil(experts * 3 * copies / shards) + spare
    sites = sites_on([i % 3 for i in range(shards)], slots)
    current = place(spec, sites, copies, EMPTY)
    for turn in range(3):
        target = rebalance(spec, sites, copies, current, zipf_load(spec, 1.0, seed + turn))
        while current != target:
            step = next_step(spec, sites, copies, current, target)
            assert step != current
            before, after = holders(current), holders(step)
            during = Counter(s for key in before for s in {*before[key], *after[key]})
            assert max(during.values()) <= slots
            assert min(map(len, after.values())) >= copies
            current = step


@pytest.mark.parametrize(("shards", "copies"), [(2, 1), (9, 1), (4, 2)])
def test_a_new_shard_holds_neighbouring_experts_which_lie_together_on_disk(shards, copies):
    placement = place(plain_model(128, 3), sites_on([0] * shards), copies, EMPTY)
    for plan in placement.shards:
        for experts in plan.experts.values():
            assert experts == tuple(range(experts[0], experts[-1] + 1))
