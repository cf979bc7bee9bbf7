"""One stored projection, checked against its format and read into a kernel layout."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from moeserve.checkpoint.stacks import Stack, Sweep
from moeserve.errors import CheckpointError
from moeserve.kernels.mx import NAN_SCALE, unpack_mxfp4
from moeserve.kernels.weights import Matrix
from moeserve.spec.scheme import BLOCK, LAYOUTS, MX_GROUP, Format, Layout, scale_cell

FLOATS = ("BF16", "F16", "F32")
_VALUE_DTYPES = {Format.BF16: FLOATS, Format.MXFP4: ("U8", "I8")}


class Window(NamedTuple):
    """Some rows and columns of a projection, as they are stored."""

    values: Tensor
    scales: Tensor | None


@dataclass(frozen=True)
class Projection:
    """Some experts' gate, up or down, or a linear layer as a stack of one."""

    format: Format
    values: Stack
    scales: Stack | None
    bias: Stack | None
    shape: tuple[int, int]  # [N, K] of a stored matrix, which may hold both gate and up
    rows: range  # those of the N that are this projection
    transposed: bool = False  # stored as [K, N]

    def part(self, experts: slice) -> "Projection":
        scales = self.scales and self.scales.part(experts)
        return replace(self, values=self.values.part(experts), scales=scales)

    def add(self, sweep: Sweep, rows: range, columns: range) -> Window:
        return Window(self._values(sweep, rows, columns), self._scales(sweep, rows, columns))

    def add_bias(self, sweep: Sweep, rows: range) -> Tensor | None:
        if self.bias is None:
            return None
        self._check_dtype(self.bias, FLOATS)
        return self._add(sweep, self.bias, (self.shape[0], 1), self._own(rows), range(1))

    def matrix(self, window: Window, device: torch.device) -> Matrix:
        """The stored numbers in a kernel layout; unquantized ones keep their float type."""
        layout, values, scales = LAYOUTS[self.format], window.values.to(device), window.scales
        if self.format is Format.MXFP4:
            values = unpack_mxfp4(values.view(torch.uint8))
        if scales is not None and self.scales is not None:
            scales = scales.view(torch.uint8) if layout is Layout.MX else scales.float()
            check_scales(scales, self.scales)
            if layout is Layout.ROW:
                scales = scales.expand(-1, values.shape[1], 1)
            scales = scales.to(device).contiguous()
        return Matrix(layout, values, scales)

    def _values(self, sweep: Sweep, rows: range, columns: range) -> Tensor:
        self._check_dtype(self.values, _VALUE_DTYPES.get(self.format, ("F8_E4M3",)))
        packed = 2 if self.format is Format.MXFP4 else 1
        grid = self.shape[0], self.shape[1] // packed
        return self._add(sweep, self.values, grid, self._own(rows), _cover(columns, packed))

    def _scales(self, sweep: Sweep, rows: range, columns: range) -> Tensor | None:
        if self.scales is None:
            return None
        layout, own = LAYOUTS[self.format], self._own(rows)
        self._check_dtype(
            self.scales, ("U8", "F8_E8M0") if layout is Layout.MX else (*FLOATS, "F8_E8M0")
        )
        height, width = scale_cell(self.format, *self.shape)
        grid = math.ceil(self.shape[0] / height), math.ceil(self.shape[1] / width)
        fused = len(self.rows) < self.shape[0]
        if self.format is Format.FP8_TENSOR and fused and math.prod(self.scales.first.shape) == 2:
            half = int(self.rows.start > 0)  # gate and up each keep their own scale
            grid, cell_rows = (2, 1), range(half, half + 1)
        elif layout is Layout.BLOCK and fused and (own.step > 1 or len(self.rows) % BLOCK):
            raise CheckpointError(
                f"{self.scales.first.name} has scale blocks that span both gate and up rows,"
                " which is not served; save the experts one tensor per projection"
            )
        else:
            cell_rows = _cover(own, height)
        return self._add(sweep, self.scales, grid, cell_rows, _cover(columns, width))

    def _own(self, rows: range) -> range:
        return self.rows[rows.start : rows.stop]

    def _check_dtype(self, stack: Stack, dtypes: tuple[str, ...]) -> None:
        if stack.first.dtype not in dtypes:
            raise CheckpointError(
                f"{stack.first.name} is {stack.first.dtype}, but the config says {self.format},"
                f" which is stored as {' or '.join(dtypes)}"
            )

    def _add(
        self, sweep: Sweep, stack: Stack, grid: tuple[int, int], rows: range, columns: range
    ) -> Tensor:
        if self.transposed:
            grid, rows, columns = (grid[1], grid[0]), columns, rows
        shape = stack.first.shape
        if self.format is Format.MXFP4 and shape[2:] == (MX_GROUP // 2,):  # gpt-oss shows groups
            shape = shape[0], shape[1] * shape[2]
        # Tools disagree on axes of length one: a scale per row is [N] or [N, 1].
        if [n for n in shape if n != 1] != [n for n in grid if n != 1]:
            raise CheckpointError(
                f"{stack.first.name} has shape {list(shape)}, but the config's"
                f" sizes and {self.format} need {list(grid)}"
            )
        window = sweep.add(stack, grid[1], rows, columns)
        return window.mT if self.transposed else window


def check_scales(scales: Tensor, source: Stack) -> None:
    """One bad scale would silently spoil every token that its expert sees."""
    each = scales.flatten(1)
    sound = each.amax(1) < NAN_SCALE if each.dtype == torch.uint8 else each.isfinite().all(1)
    if not sound.all():
        name = source.entries[sound.tolist().index(False)].name
        raise CheckpointError(f"{name} holds NaN or infinity")


def _cover(span: range, cell: int) -> range:
    """The cells of `cell` elements that `span` touches."""
    return span if cell == 1 else range(span[0] // cell, span[-1] // cell + 1)
