"""Stored tensors to typed weights, quantized on the way if they are 16-bit."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moeserve.checkpoint.index import TensorIndex
from moeserve.checkpoint.naming import Names, expert_names, module_names
from moeserve.checkpoint.projection import Projection, check_scales
from moeserve.checkpoint.stacks import Stack, sweep
from moeserve.errors import CheckpointError
from moeserve.kernels.weights import ExpertWeights, Matrix, largest_magnitudes, quantize
from moeserve.spec.families import FAMILIES
from moeserve.spec.model import ModelSpec
from moeserve.spec.scheme import Format, ScaleRule

# Of each projection, converted at a time. A CPU wants them in its cache, and a GPU few launches.
_STEP_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 25}
_GPU_STEPS = 5  # at least, so that the host holds only a part of what is asked for
_FINAL = ("F8_E4M3", "BF16")  # dtypes that need no converting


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
    projections = gate, up, down = _locate(index, stored, layer, experts)
    with sweep(index) as reads:
        # An expert's output is the sum over its slices, so only one of them may add the last.
        biases = (
            gate.add_bias(reads, rows),
            up.add_bias(reads, rows),
            None if rows.start else down.add_bias(reads, range(stored.hidden)),
        )
    gate_bias, up_bias, down_bias = (
        x if x is None else x.flatten(1).to(target.device, torch.float32) for x in biases
    )
    matrices = _read_in_steps(index, projections, rows, target)
    return ExpertWeights(matrices[0], matrices[1], matrices[2], gate_bias, up_bias, down_bias)


def read_linear(index: TensorIndex, module: str, format: Format, device: torch.device) -> Matrix:
    names = module_names(index, [module], format)
    values, scales, _ = _stacks(names, lambda tensors: Stack([index[tensors[0]]]))
    shape = values.first.shape
    if len(shape) != 2:
        raise CheckpointError(f"{values.first.name} has shape {list(shape)}: it is not a matrix")
    rows, columns = shape[0], shape[1] * (2 if format is Format.MXFP4 else 1)
    projection = Projection(format, values, scales, None, (rows, columns), range(rows))
    with sweep(index) as reads:
        window = projection.add(reads, range(rows), range(columns))
    return _as_stored(projection.matrix(window, device))[0]


def read_tensor(index: TensorIndex, name: str) -> Tensor:
    entry = index[name]
    count = math.prod(entry.shape)
    with sweep(index) as reads:
        return reads.add(Stack([entry]), count, range(1), range(count)).view(entry.shape)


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
            return Stack.select(index[tensors[0]], experts, spec.experts)
        return Stack([index[name] for name in tensors])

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


def _read_in_steps(
    index: TensorIndex, projections: Sequence[Projection], rows: range, target: Target
) -> list[Matrix]:
    """A few experts at a time, to bound the memory on the way."""
    gate = projections[0]
    count, inner = len(gate.values.entries), len(gate.rows)
    as_stored, on_host = target.format is gate.format, target.device.type == "cpu"
    step = _STEP_ELEMENTS[target.device.type] // (inner * gate.shape[1])
    share = 1 if as_stored else len(rows) / inner  # quantizing may read beyond the slice
    step = max(1, min(step, int(count * share / (1 if on_host else _GPU_STEPS))))
    if on_host and as_stored and gate.values.first.dtype in _FINAL and not gate.transposed:
        step = count
    if step >= count:
        return _read(index, projections, rows, target)
    for start in range(0, count, step):
        some = slice(start, start + step)
        parts = _read(index, [each.part(some) for each in projections], rows, target)
        if start == 0:
            wholes = [_room_for(part, count) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole.values[some] = part.values
            if whole.scales is not None and part.scales is not None:
                whole.scales[some] = part.scales
    return wholes


def _room_for(part: Matrix, count: int) -> Matrix:
    values, scales = part.values, part.scales
    scales = None if scales is None else scales.new_empty(count, *scales.shape[1:])
    return Matrix(part.layout, values.new_empty(count, *values.shape[1:]), scales)


def _read(
    index: TensorIndex, projections: Sequence[Projection], rows: range, target: Target
) -> list[Matrix]:
    hidden = range(projections[0].shape[1])
    spans = list(zip(projections, [(rows, hidden), (rows, hidden), (hidden, rows)], strict=True))
    with sweep(index) as reads:
        windows = [each.add(reads, *_needed(each, *span, target.format)) for each, span in spans]
    # Each window is let go once it is converted.
    return [
        _converted(each, each.matrix(windows.pop(0), target.device), *span, target)
        for each, span in spans
    ]


def _needed(
    projection: Projection, rows: range, columns: range, format: Format
) -> tuple[range, range]:
    """A new scale that spans slices is taken over all of them, so that `--tp` cannot change it."""
    if format is not projection.format and format in (Format.FP8_CHANNEL, Format.FP8_TENSOR):
        columns = range(projection.shape[1])
        rows = range(len(projection.rows)) if format is Format.FP8_TENSOR else rows
    return rows, columns


def _converted(
    projection: Projection, stored: Matrix, rows: range, columns: range, target: Target
) -> Matrix:
    format, weight = target.format, stored.values
    if format is projection.format:
        return _as_stored(stored)
    read_rows, read_columns = _needed(projection, rows, columns, format)
    own = weight.narrow(1, rows.start - read_rows.start, len(rows))
    own = own.narrow(2, columns.start - read_columns.start, len(columns))
    amax = None if own.shape == weight.shape else largest_magnitudes(weight, format)
    matrix = quantize(own, format, target.rule, amax)
    assert matrix.scales is not None
    check_scales(matrix.scales, projection.values)
    return matrix


def _as_stored(matrix: Matrix) -> Matrix:
    values = matrix.values.bfloat16() if matrix.scales is None else matrix.values
    return Matrix(matrix.layout, values.contiguous(), matrix.scales)
