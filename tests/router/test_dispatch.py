from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moeserve.bench.shapes import Shape, random_batch
from moeserve.router.batch import check
from moeserve.router.combine import combine, grouping
from moeserve.router.dispatch import CHOICES, Routes, Uncovered
from moeserve.router.payload import Buffer, DevicePayload
from moeserve.spec.scheme import Format, Scheme
from moeserve.wire.tensors import flat
from moeserve.wire.topology import Topology, decode, encode
from tests.pools import round_robin

SPEC = Shape(12, 3, 64, 256).spec(Scheme(Format.FP8_BLOCK))


def topology(groups, tp=1, copies=1, down=()):
    endpoints = {shard: f"host:{shard + 1}" for shard in range(groups * tp) if shard not in down}
    return Topology("m", "f", SPEC, round_robin(SPEC, groups * tp, tp, copies), endpoints)


def batch_of(ids):
    ids = torch.tensor(ids)
    return check(SPEC, 0, torch.randn(len(ids), 64), ids, torch.rand(ids.shape), None)


def ids_of(part):
    return np.frombuffer(part.ids, np.int16).reshape(-1, SPEC.top_k)


@given(
    groups=st.integers(1, 5),
    tp=st.integers(1, 2),
    copies=st.integers(1, 3),
    down=st.sets(st.integers(0, 9), max_size=2),
    ids=st.lists(st.lists(st.integers(-1, 11), min_size=3, max_size=3), min_size=1, max_size=9),
    turn=st.integers(0, 99),
)
def test_each_slice_of_each_choice_goes_once_to_a_shard_that_holds_it(
    groups, tp, copies, down, ids, turn
):
    known, batch = topology(groups, tp, copies, down), batch_of(ids)
    assert decode(encode(known)) == known
    if set(known.uncovered().get(0, ())) & set(batch.ids.flat):
        with pytest.raises(Uncovered, match="no answer from shard"):
            Routes(known).dispatch(batch, turn)
        return
    dispatch, sent = Routes(known).dispatch(batch, turn), Counter()
    for part in dispatch.parts:
        plan = known.placement.shards[part.target.shard]
        rows = slice(part.start, part.stop)
        tokens = np.arange(len(ids)) if dispatch.tokens is None else dispatch.tokens[rows]
        assert plan.shard not in down and len(set(tokens)) == len(tokens)
        chosen = ids_of(part)
        assert (chosen.max(1) >= 0).all() and part.weights == batch.weights[tokens].tobytes()
        for row, column in zip(*np.nonzero(chosen >= 0), strict=True):
            assert ids[tokens[row]][column] == chosen[row, column] in plan.experts[0]
            sent[tokens[row], column, plan.slice] += 1
    pairs = zip(*np.nonzero(batch.ids >= 0), strict=True)
    assert sent == Counter((*pair, index) for pair in pairs for index in range(tp))


@pytest.mark.parametrize("copies", [2, 3, 4])
def test_copies_of_an_expert_take_equal_turns(copies):
    routes, batch = Routes(topology(4, copies=copies)), batch_of([[5, -1, -1]])
    picked = Counter(routes.dispatch(batch, turn).parts[0].target for turn in range(CHOICES))
    assert list(picked.values()) == [CHOICES // copies] * copies


def test_copies_are_chosen_so_that_no_shard_reads_all_the_experts():
    routes, batch = Routes(topology(2, copies=2)), batch_of([[0, 1, 2], [3, -1, -1]])
    for turn in range(CHOICES):
        assert [(ids_of(part) >= 0).sum() for part in routes.dispatch(batch, turn).parts] == [2, 2]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_partial_sums_are_added_in_fp32(dtype):
    dispatch = Routes(topology(3)).dispatch(batch_of([[0, 1, 2], [-1, -1, -1]]), 0)
    partials = torch.tensor([[2.0**17], [1.0], [-(2.0**17)]]).bfloat16().repeat(1, 64)
    total = combine(partials, *grouping(dispatch, 2), dtype)
    assert total.dtype == dtype and total[:, 0].tolist() == [1, 0]


@pytest.mark.parametrize("groups", [1, 3])
def test_a_device_frontend_sends_fp8_and_combines_what_comes_back(groups):
    batch = check(SPEC, 0, *random_batch(SPEC, 40), None)
    dispatch = Routes(topology(groups)).dispatch(batch, 0)
    payload = DevicePayload(batch, dispatch, Buffer(), fp8=True)
    landing, copies = payload.prepare(), torch.zeros(40, 1)
    for part, result in zip(dispatch.parts, landing, strict=True):
        scales, rows = payload.outgoing(part)
        values = torch.frombuffer(rows, dtype=torch.float8_e4m3fn).view(-1, 64).float()
        echoed = (
            values * torch.frombuffer(bytearray(scales), dtype=torch.float32)[:, None]
        ).bfloat16()
        result[:] = flat(echoed)
        copies[slice(None) if groups == 1 else dispatch.tokens[part.start : part.stop]] += 1
    payload.finish()
    torch.testing.assert_close(batch.result() / copies, batch.hidden.float(), rtol=0.07, atol=0.001)
