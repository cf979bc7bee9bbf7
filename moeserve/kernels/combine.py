"""After the GEMMs: each token's weighted sum."""

import triton
import triton.language as tl
from torch import Tensor

from moeserve.kernels.primitives import follow
from moeserve.kernels.problem import Gemm
from moeserve.kernels.route import COUNTER_STRIDE, Routing

COLUMNS = 1024


@triton.jit
def _combine_kernel(
    y: tl.tensor,  # [pairs, H]
    out: tl.tensor,  # [tokens, H]
    routing: Routing,
    G: tl.constexpr,
    EXPERTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program sums COLUMNS of one token's pairs, in fp32."""
    ACROSS: tl.constexpr = (G.outputs + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // ACROSS).to(tl.int64)
    column = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    choice = tl.arange(0, triton.next_power_of_2(G.top_k))[:, None]
    pair = token * G.top_k + choice
    # The kernel before has waited for these, so only its outputs need a wait.
    held = tl.load(routing.ranks + pair, choice < G.top_k, -1) >= 0
    weight = 1.0 if G.weight_on_input else tl.load(routing.weights + pair, choice < G.top_k)
    follow(G.chains)
    parts = tl.load(y + pair * G.outputs + column[None, :], held & (column < G.outputs), 0.0)
    total = tl.sum(parts.to(tl.float32) * tl.where(held, weight, 0.0), 0)
    tl.store(out + token * G.outputs + column, total, column < G.outputs)
    if tl.program_id(0) == 0:
        experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
        tl.store(routing.counters + experts * COUNTER_STRIDE, 0, experts < EXPERTS)


def combine(y: Tensor, out: Tensor, routing: Routing, gemm: Gemm) -> None:
    _combine_kernel[(len(out) * triton.cdiv(gemm.outputs, COLUMNS),)](
        y, out, routing, gemm, routing.slots.shape[1], COLUMNS, maxnreg=64, **gemm.options
    )
