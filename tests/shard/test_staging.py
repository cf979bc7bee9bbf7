"""The gather and scatter kernels: on a GPU where there is one, else in Triton's interpreter."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from moeserve.bench.shapes import Shape, random_batch
from moeserve.kernels.quant import QuantFP8
from moeserve.shard.request import Request, Step
from moeserve.shard.staging import Staging
from moeserve.spec.scheme import Format, Scheme
from moeserve.wire.frames import body_of

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
STRIDE = 64 << 10


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8).flatten()


@pytest.mark.parametrize(("top_k", "hidden"), [(2, 256), (3, 200)])
def test_requests_are_merged_and_each_gets_its_own_rows_back(top_k, hidden):
    spec = Shape(8, top_k, hidden, 128).spec(Scheme(Format.FP8_BLOCK), 8)
    arena = torch.full((4 * STRIDE,), 0xFF, dtype=torch.uint8, pin_memory=DEVICE.type == "cuda")
    remote = torch.full((4 * STRIDE,), 0xFF, dtype=torch.uint8, device=DEVICE)
    requests, batches = [], []
    for place, (tokens, fp8, far) in enumerate(
        [(3, False, False), (5, True, False), (2, True, True)]
    ):
        x, ids, weights = random_batch(spec, tokens)
        x[0] *= 1000
        ids[1, 0], weights[1, 0] = -1, torch.nan
        body, offset = body_of(spec, tokens, fp8), (3 - place) * STRIDE
        rows, scales = QuantFP8(power_of_two=True)(x) if fp8 else (x, torch.empty(0))
        routing = torch.cat([as_bytes(weights), as_bytes(scales), as_bytes(ids.short())])
        arena[offset : offset + body.ids_end] = routing
        start = offset + body.hidden
        (remote if far else arena)[start : start + rows.nbytes] = as_bytes(rows)
        memory = remote if far else arena
        home = SimpleNamespace(far=far, address=memory.data_ptr())
        requests.append(Request(5, tokens, 0, fp8, body, offset, 0, home, start))
        x = (rows.float() * scales).bfloat16() if fp8 else x
        batches.append((x, ids, weights.nan_to_num()))
    before, seen = [arena.clone(), remote.cpu().clone()], []

    def negate(layer, hidden, ids, weights, out):
        seen.extend(tensor.cpu().clone() for tensor in (layer, hidden, ids, weights))
        out.copy_(-hidden)

    staging = Staging(spec, arena, DEVICE)
    staging.describe([*requests, requests[0]])  # a longer table, of which nothing may remain
    assert staging.describe(requests) == 10
    with np.errstate(all="ignore"):
        staging.run(negate, 16)
    after = [arena, remote.cpu()]  # the copy waits for the kernels

    assert seen[0].tolist() == [5]
    for got, parts in zip(seen[1:], zip(*batches, strict=True), strict=True):
        assert torch.equal(got[:10], torch.cat(parts))
    assert (seen[2][10:] == -1).all()
    for request, (x, _, _) in zip(requests, batches, strict=True):
        before[request.home.far][request.rows : request.rows + x.nbytes] = as_bytes(-x)
    assert all(map(torch.equal, after, before))


def test_three_steps_use_each_expert_once_and_add_up_across_other_passes():
    spec = Shape(64, 4, 256, 128).spec(Scheme(Format.FP8_BLOCK))
    arena = torch.zeros(2 * STRIDE, dtype=torch.uint8, pin_memory=DEVICE.type == "cuda")
    body, home = body_of(spec, 4, False), SimpleNamespace(address=arena.data_ptr())
    ids = torch.arange(0, 32, 2).view(4, 4)
    arena[: body.ids_end] = torch.cat([as_bytes(torch.ones(4, 4)), as_bytes(ids.short())])
    rows = arena[body.hidden : body.end].view(torch.bfloat16).fill_(1)
    staging, counts = Staging(spec, arena, DEVICE), []

    def add_ids(layer, hidden, ids, weights, out):
        counts.append(int((ids >= 0).sum()))
        out.copy_(hidden * ((ids + 1) * weights).sum(1, keepdim=True))

    for step in (Step.FETCH, Step.WHOLE, Step.FIRST_HALF, Step.WHOLE, Step.SECOND_HALF):
        offset = 0 if step else STRIDE
        where = offset, 0, home, offset + body.hidden
        staging.describe([Request(0, 4, 0, False, body, *where, step=step)])
        staging.run(add_ids, 4)
        staging._out.cpu()  # waits for the kernels
    assert counts[0] == 0 and 6 <= counts[2] <= 10 and counts[2] + counts[4] == 16
    assert torch.equal(rows.view(4, -1).long(), (ids + 1).sum(1, keepdim=True).expand(4, 256))


COMPILE = """
import torch
from tests.kernels.offline import compile_for
from moeserve.bench.shapes import SHAPES
from moeserve.shard.staging import Staging
from moeserve.spec.scheme import Format, Scheme

compiled = compile_for(90)
memory = torch.empty(128, dtype=torch.uint8)
spec = SHAPES["dsv3-tp8"].spec(Scheme(Format.FP8_BLOCK))
staging = Staging(spec, memory, torch.device("cpu"))
for size in (1, 32):
    staging.run(lambda *args: None, size)
assert len(compiled) == 3
for kernel in (kernel for kernel in compiled.values() if kernel.name != "_copy"):
    assert "ld.global.v4" in kernel.asm["ptx"] and "st.global.v4" in kernel.asm["ptx"]
"""


@pytest.mark.slow
def test_the_kernels_compile_once_for_hopper_and_move_sixteen_bytes_at_a_time(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    subprocess.run([sys.executable, "-c", COMPILE], check=True)
