import threading

import pytest
import torch
from torch.nn.functional import silu

from moeserve.bench.shapes import random_batch, random_weights
from moeserve.kernels.reference import relative_error
from moeserve.shard import cpu_store
from moeserve.spec.model import ModelSpec
from moeserve.spec.scheme import Format, Layout, Scheme

SPEC = ModelSpec("random", 6, 2, 520, 136, {0: Scheme(Format.FP8_BLOCK, fp8_activations=False)})


@pytest.mark.parametrize("packing", sorted({False, cpu_store._PACKING}))
@pytest.mark.parametrize("tokens", [1, 1100])  # the second takes several steps of both kinds
def test_packed_and_plain_weights_give_each_tokens_sum(tokens, packing, monkeypatch):
    monkeypatch.setattr(cpu_store, "_PACKING", packing)
    store, weights = cpu_store.CpuStore(SPEC), random_weights(SPEC, Layout.BLOCK)
    before = set(threading.enumerate())
    store.put(0, range(SPEC.experts), weights)
    assert set(threading.enumerate()) <= before  # one that stayed would keep an OpenMP team
    hidden, ids, routing = random_batch(SPEC, tokens)
    out = torch.empty_like(hidden)
    store.program(0)(torch.tensor([0]), hidden, ids, routing, out)

    gate, up, down = (m.dequantize().mT for m in (weights.gate, weights.up, weights.down))
    each = (silu(hidden.float() @ gate) * (hidden.float() @ up)) @ down  # [E, T, H]
    expected = (each[ids, torch.arange(tokens)[:, None]] * routing[..., None]).sum(1)
    assert relative_error(out, expected) < 0.01
    assert store.weight_bytes == 3 * 2 * SPEC.experts * SPEC.hidden * SPEC.intermediate


def test_few_row_counts_reach_the_library_that_keeps_a_kernel_for_each(monkeypatch):
    counts = set()

    def linear(rows, matrix):
        counts.add(len(rows))
        return rows

    monkeypatch.setattr(cpu_store, "linear", linear)
    for count in range(1, 1025):
        rows = torch.randn(count, 1)
        assert torch.equal(cpu_store._project(rows, rows), rows)
    assert len(counts) == 64
