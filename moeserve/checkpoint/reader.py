"""Stored tensors to typed weights, quantized on the way if they are 16-bit."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moeserve.checkpoint.index import TensorIndex
from moeserve.checkpoint.naming import Names, expert_names, module_names
from moeserve.checkpoint.projection import Projection, check_scales
from moeserve.checkpoint.stacks import Stack
from moeserve.errors import CheckpointError
from moeserve.kernels.weights import ExpertWeights, Matrix, largest_magnitudes, quantize
from moeserve.spec.families import FAMILIES
from moeserve.spec.model import ModelSpec
from moeserve.spec.scheme import Format, ScaleRule

# Weights converted at a time. A CPU wants them in its cache, and a GPU wants few launches.
_BATCH_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 25}


class Target(NamedTuple):
    """What the weights are to become, and where."""

    format: Format
    rule: ScaleRule
    device: torch.device


def read_experts(
    index: TensorIndex,
    stored: ModelSpec,
    layer: int,
    experts: Sequence[int],
    rows: range,
    target: Target,
) -> ExpertWeights:
    gate, up, down = _locate(index, stored, layer, experts)
    hidden, device = range(stored.hidden), target.device
    # An expert's output is the sum over its slices, so only one of them may add this.
    down_bias = down.read_bias(hidden, device) if rows.start == 0 else None
    return ExpertWeights(
        _read(gate, rows, hidden, target),
        _read(up, rows, hidden, target),
        _read(down, hidden, rows, target),
        gate.read_bias(rows, device),
        up.read_bias(rows, device),
        down_bias,
    )


def read_linear(index: TensorIndex, module: str, format: Format, device: torch.device) -> Matrix:
    names = module_names(index, [module], format)
    values, scales, _ = _stacks(names, lambda tensors: Stack(index.files, [index[tensors[0]]]))
    shape = values.first.shape
    if len(shape) != 2:
        raise CheckpointError(f"{values.first.name} has shape {list(shape)}: it is not a matrix")
    rows, columns = shape[0], shape[1] * (2 if format is Format.MXFP4 else 1)
    projection = Projection(format, values, scales, None, (rows, columns), range(rows))
    return projection.read(range(rows), range(columns), device)[0]


def read_tensor(index: TensorIndex, name: str) -> Tensor:
    entry = index[name]
    count = math.prod(entry.shape)
    return Stack(index.files, [entry]).read(count, range(1), range(count)).view(entry.shape)


def _stacks(
    names: Names, stack: Callable[[list[str]], Stack]
) -> tuple[Stack, Stack | None, Stack | None]:
    def find(suffix: str) -> Stack:
        return stack([module + suffix for module in names.modules])

    scales, bias = (None if s is None else find(s) for s in (names.scales, names.bias))
    return find(names.values), scales, bias


def _locate(
    index: TensorIndex, spec: ModelSpec, layer: int, experts: Sequence[int]
) -> tuple[Projection, Projection, Projection]:
    format, hidden, inner = spec.layers[layer].format, spec.hidden, spec.intermediate
    names = expert_names(index, spec, layer, experts)
    stacked = names[0].stacked
    for each in names:
        if (each.bias is not None) != spec.bias:
            raise CheckpointError(
                f"{each.modules[0]} has {'no' if spec.bias else 'a'} bias, unlike the experts of"
                f" the {spec.family} family"
            )

    def stack(tensors: list[str]) -> Stack:
        if stacked:
            return Stack.select(index.files, index[tensors[0]], experts, spec.experts)
        return Stack(index.files, [index[name] for name in tensors])

    gate, up, down = (_stacks(each, stack) for each in names)
    height, gate_rows, up_rows = inner, range(inner), range(inner)
    if stacked:
        height, up_rows = 2 * inner, range(inner, 2 * inner)
        if FAMILIES[spec.family].interleaved:
            gate_rows, up_rows = range(0, height, 2), range(1, height, 2)
    # Either stack alone can be square, but never both, so together they show the orientation.
    shapes = gate[0].first.shape, down[0].first.shape
    transposed = stacked and shapes == ((hidden, height), (inner, hidden))
    return (
        Projection(format, *gate, (height, hidden), gate_rows, transposed),
        Projection(format, *up, (height, hidden), up_rows, transposed),
        Projection(format, *down, (hidden, inner), range(hidden), transposed),
    )


def _read(projection: Projection, rows: range, columns: range, target: Target) -> Matrix:
    """Whatever needs converting goes a few experts at a time, to bound the temporaries."""
    as_stored, device = target.format is projection.format, target.device
    final = projection.values.first.dtype in ("F8_E4M3", "BF16") and not projection.transposed
    if as_stored and final:
        return projection.read(rows, columns, device)
    count = len(projection.values.entries)
    batch = max(1, _BATCH_ELEMENTS[device.type] // math.prod(projection.shape))
    for start in range(0, count, batch):
        experts = slice(start, start + batch)
        part = projection.part(experts)
        if as_stored:
            matrix = part.read(rows, columns, device)
        else:
            matrix = _quantized(part, rows, columns, target)
        if start == 0:
            values = matrix.values.new_empty(count, *matrix.values.shape[1:])
            scales = matrix.scales
            scales = None if scales is None else scales.new_empty(count, *scales.shape[1:])
        values[experts] = matrix.values
        if scales is not None and matrix.scales is not None:
            scales[experts] = matrix.scales
    if scales is not None:
        check_scales(scales, projection.values)
    return Matrix(matrix.layout, values, scales)


def _quantized(projection: Projection, rows: range, columns: range, target: Target) -> Matrix:
    """A scale that spans slices is taken over all of them, so that `--tp` cannot change it."""
    format, rule, device = target
    span_rows, span_columns = rows, columns
    if format in (Format.FP8_CHANNEL, Format.FP8_TENSOR):
        span_columns = range(projection.shape[1])
    if format is Format.FP8_TENSOR:
        span_rows = range(len(projection.rows))
    weight = projection.read_values(span_rows, span_columns, device)
    if (span_rows, span_columns) == (rows, columns):
        return quantize(weight, format, rule)
    own = weight.narrow(1, rows.start - span_rows.start, len(rows))
    own = own.narrow(2, columns.start - span_columns.start, len(columns))
    return quantize(own, format, rule, largest_magnitudes(weight, format))
