"""Copies between a GPU's tensors and the mailbox.

Kernels reach host memory directly: in a graph that is one node each way, where the copy engine
would need five.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeserve.frontends.handoff import mailbox as box
from moeserve.frontends.handoff.mailbox import Mailbox

LAYER, TOKENS, REPLY, FAILED = map(tl.constexpr, (box.LAYER, box.TOKENS, box.REPLY, box.FAILED))


@triton.jit(do_not_specialize=["layer"])
def _post(  # type: ignore[no-untyped-def]
    hidden, ids, weights, padding, control, box_hidden, box_ids, box_weights,
    layer, hidden_stride, ids_stride, weights_stride, padding_stride,
    H: tl.constexpr, K: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One program copies one token; the first also writes the header."""
    token = tl.program_id(0).to(tl.int64)
    columns, slots = tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_K)
    row = tl.load(hidden + token * hidden_stride + columns, columns < H)
    chosen = tl.load(ids + token * ids_stride + slots, slots < K).to(tl.int32)
    routing = tl.load(weights + token * weights_stride + slots, slots < K)
    if padding is not None:
        chosen = tl.where(tl.load(padding + token * padding_stride), -1, chosen)
    tl.store(box_hidden + token * H + columns, row.to(tl.bfloat16), columns < H)
    tl.store(box_ids + token * K + slots, chosen, slots < K)
    tl.store(box_weights + token * K + slots, routing.to(tl.float32), slots < K)
    if token == 0:
        tl.store(control + LAYER, layer)
        tl.store(control + TOKENS, tl.num_programs(0))
        tl.store(control + REPLY, 0)


@triton.jit(debug=True)  # without it, Triton leaves the assertion out
def _collect(  # type: ignore[no-untyped-def]
    out, control, box_out, out_stride, H: tl.constexpr, BLOCK_H: tl.constexpr
):
    """One program copies one token's sum. After a failure the first stops the device instead."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK_H)
    row = tl.load(box_out + token * H + columns, columns < H, volatile=True)
    if token == 0:
        failed = tl.load(control + FAILED, volatile=True)
        tl.device_assert(failed == 0, "the expert pool failed; the moeserve line above says why")
    tl.store(out + token * out_stride + columns, row.to(out.dtype.element_ty), columns < H)


def post(
    mailbox: Mailbox,
    layer: int,
    hidden: Tensor,  # [T, H]; rows may be apart, as in the other three
    ids: Tensor,  # [T, k]
    weights: Tensor,  # [T, k]
    padding: Tensor | None,  # [T] bool
) -> None:
    hidden, ids, weights = (
        x if x.stride(1) == 1 else x.clone(memory_format=torch.contiguous_format)
        for x in (hidden, ids, weights)
    )
    (tokens, width), top_k = hidden.shape, ids.shape[1]
    _post[(tokens,)](
        hidden, ids, weights, padding,
        mailbox.control, mailbox.hidden, mailbox.ids, mailbox.weights,
        layer, hidden.stride(0), ids.stride(0), weights.stride(0),
        0 if padding is None else padding.stride(0),
        width, top_k, triton.next_power_of_2(width), triton.next_power_of_2(top_k),
    )  # fmt: skip


def collect(mailbox: Mailbox, out: Tensor) -> None:
    tokens, width = out.shape
    _collect[(tokens,)](
        out, mailbox.control, mailbox.out, out.stride(0), width, triton.next_power_of_2(width)
    )
