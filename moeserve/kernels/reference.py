"""The experts' arithmetic in torch: the kernels' specification, and the CPU backend."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from moeserve.kernels.quant import scale_for, split_groups
from moeserve.kernels.weights import ExpertWeights
from moeserve.spec.model import Activation, ModelSpec
from moeserve.spec.scheme import BLOCK

Projection = Callable[[Tensor, Tensor], Tensor]  # rows [M, K] and a matrix [N, K] to [M, N]

# Temporaries of this size stay in a CPU's cache, and malloc reuses them without page faults.
_STEP_VALUES = 1 << 18
_STEP_PAIRS = 64  # at least, so that decoding takes one step however wide the model is


@dataclass(frozen=True)
class DenseExpert:
    """A slice of one expert, dequantized."""

    gate_up: Tensor  # [2I, H]
    down: Tensor  # [H, I]
    gate_up_bias: Tensor | None  # [2I] fp32
    down_bias: Tensor | None  # [H] fp32


def dense_experts(
    weights: ExpertWeights,
    indices: Sequence[int],
    dtype: torch.dtype,
    keep: Callable[[Tensor], Tensor] = torch.clone,  # copies a matrix out of a reused buffer
) -> list[DenseExpert]:
    _, width, hidden = weights.gate.values.shape
    # Fresh buffers of the size of those that are kept would fragment the heap for good.
    gate_up = weights.gate.values.new_empty(2 * width, hidden, dtype=dtype)
    down = gate_up.new_empty(hidden, width)
    experts = []
    for index in indices:
        gate_up[:width] = weights.gate[index].dequantize()
        gate_up[width:] = weights.up[index].dequantize()
        down[:] = weights.down[index].dequantize()
        bias = None
        if weights.gate_bias is not None and weights.up_bias is not None:
            bias = torch.cat([weights.gate_bias[index], weights.up_bias[index]])
        down_bias = None if weights.down_bias is None else weights.down_bias[index].clone()
        experts.append(DenseExpert(keep(gate_up), keep(down), bias, down_bias))
    return experts


def round_to_fp8(x: Tensor, group: int) -> Tensor:
    """What `QuantFP8` with power-of-two scales leaves of `x`, in fp32.

    A CPU casts to FP8 one element at a time. Adding and subtracting 1.5 * 2^20 times an element's
    power of two rounds it to the same three mantissa bits, with vector instructions.
    """
    groups = split_groups(x.float(), group)
    scale = scale_for(groups.abs().amax(-1, keepdim=True), power_of_two=True)
    values = groups / scale
    power = (values.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=2.0**-6)
    values.add_(power, alpha=1.5 * 2**20).sub_(power, alpha=1.5 * 2**20).mul_(scale)
    return values.flatten(-2)[..., : x.shape[-1]]


def activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if activation.limit is not None:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    if activation.up_offset:
        up = up + activation.up_offset
    if activation.alpha == 1:
        return silu(gate).mul_(up)
    return torch.sigmoid(activation.alpha * gate).mul_(gate).mul_(up)


def run_experts(
    spec: ModelSpec,
    experts: Mapping[int, DenseExpert],
    hidden: Tensor,
    ids: Tensor,
    weights: Tensor,
    fp8_activations: bool,
    project: Projection = linear,
) -> Tensor:
    """Each token's weighted sum `[T, H]` in fp32. Ids that `experts` lacks add nothing."""
    out = torch.zeros(hidden.shape, dtype=torch.float32, device=hidden.device)
    chosen: dict[int, list[int]] = {}
    for pair, expert in enumerate(ids.flatten().tolist()):
        if expert in experts:
            chosen.setdefault(expert, []).append(pair)
    if not chosen:
        return out

    dtype = experts[next(iter(chosen))].down.dtype
    x = (round_to_fp8(hidden, hidden.shape[1]) if fp8_activations else hidden).to(dtype)

    def through(rows: Tensor, sizes: list[int], matrices: list[Tensor]) -> Tensor:
        return torch.cat(list(map(project, rows.split_with_sizes(sizes), matrices))).float()

    for step in _steps(chosen, max(_STEP_VALUES // hidden.shape[1], _STEP_PAIRS)):
        used, sizes = [experts[e] for e in step], [len(chosen[e]) for e in step]
        pairs = torch.tensor([pair for e in step for pair in chosen[e]], device=hidden.device)
        tokens, routing = pairs // ids.shape[1], weights.take(pairs)[:, None].float()
        gate_up = through(x.index_select(0, tokens), sizes, [e.gate_up for e in used])
        if spec.weight_on_input:
            gate_up.mul_(routing)
        _add_biases(gate_up, sizes, [e.gate_up_bias for e in used])
        gate, up = gate_up.chunk(2, dim=1)
        h = activate(gate, up, spec.activation)
        h = round_to_fp8(h, BLOCK) if fp8_activations else h
        y = through(h.to(dtype), sizes, [e.down for e in used])
        _add_biases(y, sizes, [e.down_bias for e in used])
        # Given int64 indices, a CPU would sort them first, on all its threads.
        out.index_add_(0, tokens.int(), y if spec.weight_on_input else y.mul_(routing))
    return out


def _steps(chosen: Mapping[int, list[int]], most: int) -> Iterator[list[int]]:
    """The experts in order, in runs that have `most` pairs at most, or else one expert."""
    step: list[int] = []
    pairs = 0
    for expert in sorted(chosen):
        if step and pairs + len(chosen[expert]) > most:
            yield step
            step, pairs = [], 0
        step.append(expert)
        pairs += len(chosen[expert])
    yield step


def _add_biases(y: Tensor, sizes: list[int], biases: list[Tensor | None]) -> None:
    if any(bias is not None for bias in biases):
        for part, bias in zip(y.split(sizes), biases, strict=True):
            if bias is not None:
                part.add_(bias)


def exact_experts(
    spec: ModelSpec, weights: ExpertWeights, hidden: Tensor, ids: Tensor, topk_weights: Tensor
) -> Tensor:
    """fp32 arithmetic on the dequantized `weights` of all experts: what accuracy is measured on."""
    used = [expert for expert in ids.unique().tolist() if expert >= 0]
    out = torch.zeros_like(hidden, dtype=torch.float32)
    for start in range(0, len(used), 4):  # a whole layer in fp32 would take gigabytes
        some = used[start : start + 4]
        experts = dict(zip(some, dense_experts(weights, some, torch.float32), strict=True))
        out += run_experts(spec, experts, hidden, ids, topk_weights, fp8_activations=False)
    return out


def relative_error(y: Tensor, reference: Tensor) -> float:
    """`|y - reference| / |reference|`; NaN, which fails every bound, if either holds one."""
    reference = reference.double()
    return float((y.to(reference) - reference).norm() / reference.norm().clamp(min=1e-300))
