"""`helm test`: every expert of one layer answers, and the same by both routes."""

import os

import torch

import moeserve

address = os.environ["MOESERVE_ADDRESS"]
with (
    moeserve.Client(address, route="router", timeout=120) as routed,
    moeserve.Client(address, route="direct", timeout=120) as direct,
):
    spec = routed.spec
    layer = min(spec.layers)
    hidden = torch.randn(spec.experts, spec.hidden, dtype=torch.bfloat16)
    ids = (torch.arange(spec.experts)[:, None] + torch.arange(spec.top_k)) % spec.experts
    weights = torch.full(ids.shape, 1 / spec.top_k)
    first, second = (c.forward(layer, hidden, ids, weights).float() for c in (routed, direct))

    assert first.isfinite().all() and first.any(), "the answer is zero or not finite"
    assert (first - second).norm() <= 0.025 * first.norm(), "the two routes disagree"
    print(f"{routed.model}: {spec.experts} experts of layer {layer} answered by both routes")
