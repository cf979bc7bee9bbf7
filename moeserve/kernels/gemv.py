"""The whole layer for very few tokens, in two launches and with no sort.

Every weight is used once, so plain multiplications keep up with the memory. Weights are
`[runs, rows, RUN]`: each thread takes one run of inputs, which lies inside one scale group of
every layout, from all of its program's rows. Gluon is used only to pin that layout.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from moeserve.kernels.gemm import add_bias, block_scales, mx_scales, weight_offsets
from moeserve.kernels.primitives import (
    BLOCK,
    activate,
    follow,
    mx_scale,
    round_to_fp8,
    shuffled,
    widen,
)
from moeserve.kernels.problem import Gemm, Operands
from moeserve.kernels.route import Routing, slots_of
from moeserve.kernels.tiles import Tile

RUN = gl.constexpr(16)


@gluon.jit
def _axes(T: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Each run's first input, the rows, and the places in a run."""
    WARPS: gl.constexpr = T.depth // (32 * RUN)
    ACROSS: gl.constexpr = T.warps // WARPS
    TILE: gl.constexpr = gl.BlockedLayout([1, 1, RUN], [32, 1, 1], [WARPS, ACROSS, 1], [2, 0, 1])
    runs = gl.arange(0, T.depth // RUN, gl.SliceLayout(1, gl.SliceLayout(2, TILE)))
    rows = gl.arange(0, T.width, gl.SliceLayout(0, gl.SliceLayout(2, TILE)))
    places = gl.arange(0, RUN, gl.SliceLayout(0, gl.SliceLayout(1, TILE)))
    return RUN * runs[:, None], rows[None, :], places[None, :][:, None, :]


@gluon.jit
def _run_pointers(start: gl.tensor, places: gl.tensor) -> gl.tensor:
    return gl.multiple_of(start[:, :, None] + places, [1, 1, 16])


@gluon.jit
def _load_weights(
    o: Operands,
    slot: gl.tensor,
    first: gl.tensor,
    k: gl.tensor,
    live: gl.tensor,
    G: gl.constexpr,
    T: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """The runs that start at inputs `k` of the stored rows from `first` on, and their scales."""
    _, rows, places = _axes(T)
    runs = _run_pointers(o.w + weight_offsets(slot, first, k, G) + rows * BLOCK, places)
    w = gl.load(runs, live[:, :, None], 0, eviction_policy="evict_first")
    scale = 1.0
    if G.block_scales:
        scale = gl.load(block_scales(o, slot, first, k, G), live, 0.0)
    if G.mx_scales:
        scale = mx_scale(gl.load(mx_scales(o, slot, shuffled(first + rows), k, G), live, 0))
    if G.row_scales:
        scale *= gl.load(o.w_rows + slot * G.n + shuffled(first + rows), live, 0.0)
    return w, scale


@gluon.jit
def _dot(w: gl.tensor, x: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return gl.sum(widen(w, G.fp8).to(gl.float32) * x, 2)


@gluon.jit
def _rounded(x: gl.tensor, G: gl.constexpr) -> gl.tensor:
    """`x` as FP8 leaves it. A power-of-two scale changes no mantissa, so none is needed."""
    return round_to_fp8(x, 0.0) if G.fp8_activations else x


@gluon.jit
def _list_choices(
    routing: Routing, G: gl.constexpr, T: gl.constexpr, EXPERTS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """How many of the token's choices to run, and their numbers at 4 bits each. A shard that
    holds few of them lists only those, since masked work takes as many instructions."""
    TOP_K: gl.constexpr = G.top_k
    if T.listed:
        count, listed = 0, gl.cast(0, gl.int64)
        for choice in gl.static_range(TOP_K):
            expert = gl.load(routing.ids + gl.program_id(2) * TOP_K + choice)
            held = (slots_of(routing, expert, EXPERTS) >= 0).to(gl.int32)
            listed |= (held * choice).to(gl.int64) << 4 * count
            count += held
    else:
        count, listed = TOP_K, 0
    return count, listed


@gluon.jit
def _locate(
    routing: Routing,
    choices: gl.tuple,
    index: gl.tensor,
    G: gl.constexpr,
    T: gl.constexpr,
    EXPERTS: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """The pair and slot of a listed choice."""
    count, listed = choices
    choice = (listed >> 4 * (index % 16) & 15).to(gl.int32) if T.listed else index
    pair = gl.program_id(2) * G.top_k + choice
    return pair, slots_of(routing, gl.load(routing.ids + pair, index < count, -1), EXPERTS)


@gluon.jit
def _gate_up_kernel(
    o: Operands, routing: Routing, G: gl.constexpr, T: gl.constexpr, EXPERTS: gl.constexpr
) -> None:
    """One program computes T.width of a pair's activations in bf16, or of each listed pair's."""
    follow(G.chains)
    choices = _list_choices(routing, G, T, EXPERTS)
    for index in range(choices[0] if T.listed else 1):
        pair, slot = _locate(routing, choices, index + gl.program_id(1), G, T, EXPERTS)
        if slot >= 0:
            _activate_pair(o, routing, pair, slot, G, T)


@gluon.jit
def _activate_pair(
    o: Operands,
    routing: Routing,
    pair: gl.tensor,
    slot: gl.tensor,
    G: gl.constexpr,
    T: gl.constexpr,
) -> None:
    runs, rows, places = _axes(T)
    token = o.a + gl.program_id(2) * G.inputs
    skipped = gl.program_id(0) * T.width // BLOCK * BLOCK
    first = gl.program_id(0) * T.width + skipped
    gate = gl.zeros_like(runs + rows).to(gl.float32)
    up = gate
    for start in range(0, G.k, T.depth):
        k = start + runs
        gate_runs, gate_scale = _load_weights(o, slot, first, k, k < G.k, G, T)
        up_runs, up_scale = _load_weights(o, slot, first + BLOCK, k, k < G.k, G, T)
        at = k[:, :, None] + places
        x = _rounded(gl.load(token + at, at < G.inputs, 0.0).to(gl.float32), G)
        gate += _dot(gate_runs, x, G) * gate_scale
        up += _dot(up_runs, x, G) * up_scale
    scale = gl.load(routing.weights + pair) if G.weight_on_input else 1.0
    n = shuffled(first + rows)
    gate, up = gl.reduce((gate, up), 0, _add_both)
    h = activate(
        add_bias(gate[None, :] * scale, o, slot, n, G),
        add_bias(up[None, :] * scale, o, slot, n + BLOCK, G),
        G,
    )
    gl.store(o.out + pair * (G.n // 2) + n - skipped, _rounded(h, G))


@gluon.jit
def _add_both(a: gl.tensor, b: gl.tensor, c: gl.tensor, d: gl.tensor) -> tuple[gl.tensor, ...]:
    return a + c, b + d


@gluon.jit
def _down_kernel(
    o: Operands, routing: Routing, G: gl.constexpr, T: gl.constexpr, EXPERTS: gl.constexpr
) -> None:
    """One program computes T.width of a token's outputs, over all of its experts, whose
    activations it takes end to end. Even with none it takes a step, for the wait in it."""
    runs, rows, places = _axes(T)
    first = gl.program_id(0) * T.width
    n = shuffled(first + rows)
    if G.chains:
        # The kernel before has waited for the ids, so only its activations need a wait.
        gdc_launch_dependents()
    total = gl.zeros_like(runs + rows).to(gl.float32)
    choices = _list_choices(routing, G, T, EXPERTS)
    next_pair, next_slot = _locate(routing, choices, runs // G.k, G, T, EXPERTS)
    for start in range(0, gl.maximum(choices[0], 1) * G.k, T.depth):
        pair, slot, k, live = next_pair, next_slot, (start + runs) % G.k, next_slot >= 0
        w, scale = _load_weights(o, slot, first, k, live, G, T)
        weight = 1.0 if G.weight_on_input else gl.load(routing.weights + pair, live, 0.0)
        following = (start + T.depth + runs) // G.k
        next_pair, next_slot = _locate(routing, choices, following, G, T, EXPERTS)
        if G.chains:
            gdc_wait()
        h = gl.load(_run_pointers(o.a + pair * G.k + k, places), live[:, :, None], 0.0)
        part = _dot(w, h.to(gl.float32), G) * scale
        if o.bias is not None:
            part += gl.load(o.bias + slot * G.n + n, live & (k == 0), 0.0)
        total += part * weight
    out = o.out + gl.program_id(2) * G.outputs
    gl.store(out + n, gl.sum(total, 0)[None, :], n < G.outputs)


def run_gemv(operands: Operands, routing: Routing, gemm: Gemm, tile: Tile) -> None:
    tokens = len(routing.ids)
    if gemm.gated:
        choices = 1 if tile.listed else gemm.top_k
        kernel, grid = _gate_up_kernel, (gemm.n // 2 // tile.width, choices, tokens)
    else:
        kernel, grid = _down_kernel, (gemm.n // tile.width, 1, tokens)
    kernel[grid](
        *(operands, routing, gemm, tile, routing.slots.shape[1]),
        num_warps=tile.warps,
        maxnreg=tile.registers,
        **gemm.options,
    )
