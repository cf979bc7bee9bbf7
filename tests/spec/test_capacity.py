import pytest

from moeserve import InvalidRequest
from moeserve.spec.capacity import Device, check_total, fit
from moeserve.spec.memory import shard_bytes
from moeserve.spec.model import ModelSpec
from moeserve.spec.placement import Placement, split_rows
from moeserve.spec.scheme import UNQUANTIZED, Format, Layout, Scheme
from moeserve.spec.settings import Settings

GIB = 1 << 30
SPEC = ModelSpec("test", 128, 8, 2048, 768, dict.fromkeys(range(48), Scheme(Format.FP8_BLOCK)))
SLOTS = 128 * 48  # 27 GiB


def fitted(gpus, spec=SPEC, **settings):
    """`gpus` has a shard's GPU number and that GPU's free GiB."""
    settings = Settings("m", shards=len(gpus), **settings)
    new = {
        shard: Device("10.0.0.1", "id", "a", f"cuda:{gpu}", free * GIB)
        for shard, (gpu, free) in enumerate(gpus)
    }
    return fit(spec, settings, Placement(split_rows(spec.intermediate, settings.tp), ()), [], new)


def test_shards_that_share_a_device_are_checked_against_its_memory_together():
    fitted([(0, 16), (1, 16), (2, 16), (3, 16)])
    message = r"too big .* shards 0-1 need \d+\.\d+ GiB of cuda:0 on 10.0.0.1, which has 16\.0+ GiB"
    with pytest.raises(InvalidRequest, match=message):
        fitted([(0, 16), (0, 16), (1, 16), (1, 16)], gpus_per_shard=0.5)


def test_spare_is_a_fraction_of_what_a_shard_holds_plus_a_slot_for_moves():
    sites, _ = fitted([(0, 80), (1, 80)], spare=0.25)
    assert [site.slots for site in sites] == [{Layout.BLOCK: SLOTS // 2 * 5 // 4 + 1}] * 2


@pytest.mark.parametrize("spare", [None, 0, 5])
@pytest.mark.parametrize("free", [34, 48, 200])
@pytest.mark.parametrize("tp", [1, 2])
def test_arenas_hold_their_experts_and_never_pass_the_device(spare, free, tp):
    sites, placement = fitted([(0, free), (0, free)], spare=spare, tp=tp, gpus_per_shard=0.5)
    assert sum(shard_bytes(SPEC, 768 // tp, site.slots) for site in sites) <= free * GIB
    for site, plan in zip(sites, placement.shards, strict=True):
        assert sum(map(len, plan.experts.values())) < site.slots[Layout.BLOCK] <= SLOTS + 1


def test_by_default_a_roomy_device_can_take_over_every_expert():
    sites, _ = fitted([(0, 80), (1, 80)])
    assert all(site.slots[Layout.BLOCK] >= SLOTS for site in sites)


def test_a_small_device_gets_fewer_experts_than_a_large_one():
    _, placement = fitted([(0, 10), (1, 80)])
    small, large = (sum(map(len, plan.experts.values())) for plan in placement.shards)
    assert small < large == SLOTS - small


def test_a_layer_kept_in_16_bits_has_slots_of_its_own():
    spec = ModelSpec("test", 8, 2, 256, 256, {0: UNQUANTIZED, 1: SPEC.layers[0], 2: SPEC.layers[0]})
    sites, _ = fitted([(0, 80), (1, 80)], spec, spare=0)
    assert sites[0].slots == {Layout.BF16: 5, Layout.BLOCK: 9}


def test_a_model_larger_than_all_devices_is_refused_with_both_sizes():
    with pytest.raises(InvalidRequest, match=r"too big .* need 54\.\d+ GiB .* is 16\.0+ GiB"):
        check_total(SPEC, Settings("m", device="cpu"), 16 * GIB, "free memory here")
