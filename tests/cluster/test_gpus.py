"""Placement on a node with four logical GPUs. Only their memory query is pretended."""

import re

import pytest
import ray

import moeserve
from moeserve.cluster.runtime import embedded
from moeserve.spec.memory import RESERVED_BYTES
from tests.services import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def four_gpus():
    def pretend_room_for_one_shard():
        import torch

        torch.cuda.mem_get_info = lambda: (RESERVED_BYTES * 3 // 2,) * 2

    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        hook = {"worker_process_setup_hook": pretend_room_for_one_shard}
        with embedded({"num_gpus": 4}, runtime_env=hook):
            yield


def test_shards_that_ray_packs_onto_one_gpu_are_checked_against_it_together(traffic_model):
    seen = set()

    def note(status):
        seen.update((s["id"], s["node"], s["device"]) for s in status["shards"] if s["device"])

    wanted = (
        r"too big .* shards (\d)(?:, |-)(\d) need 4\.\d GiB of (cuda:\d) on (\S+), which has 3\."
    )
    with pytest.raises(moeserve.InvalidRequest, match=wanted) as refusal:
        moeserve.serve(traffic_model, shards=4, gpus_per_shard=0.5, port=0, progress=note)
    *sharers, device, node = re.search(wanted, str(refusal.value)).groups()
    assert seen
    for shard, *place in seen:
        assert (place == [node, device]) == (str(shard) in sharers)


def test_more_shards_than_gpus_fail_in_bounded_time_with_what_is_needed_and_what_exists(
    traffic_model,
):
    wait_for(lambda: ray.available_resources().get("GPU") == 4)
    wanted = "cannot place 5 shard.* need 1 GPU each: .* after 2 s; the Ray cluster has 4 GPU"
    with pytest.raises(moeserve.InvalidRequest, match=wanted):
        moeserve.serve(traffic_model, shards=5, placement_timeout=2, port=0)
    wait_for(lambda: ray.available_resources().get("GPU") == 4)
