"""One projection of many experts, laid out for the kernels in a fixed number of slots."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeserve.kernels.quant import FP8, scale_for, split_groups
from moeserve.kernels.weights import Matrix
from moeserve.spec.memory import padded
from moeserve.spec.scheme import BLOCK, MX_GROUP, Layout

MAX_SHIFT_LOSS = 1e-3
STEP_ELEMENTS = 1 << 25  # converted at a time, which bounds the temporaries
UNIT_EXPONENT = 127  # the e8m0 byte of 1.0


def shift_to_rows(matrix: Matrix) -> tuple[Matrix, Tensor]:
    """The stack with one power-of-two scale per row, and which matrices lose too much by that.

    Only values that fall below e4m3's normal range change. The loss is taken for each group of
    inputs apart, since small weights may meet large activations.
    """
    weights = matrix.dequantize()
    scales = scale_for(weights.abs().amax(-1, keepdim=True), power_of_two=True)
    values = weights.div_(scales).to(FP8)
    relative = scales / scales.amax(-2, keepdim=True)

    def group_norms(x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(split_groups(x.mul_(relative), MX_GROUP), dim=(-3, -1))

    loss = group_norms(values.float().sub_(weights))
    lossy = (loss > MAX_SHIFT_LOSS * group_norms(weights)).any(-1)
    return Matrix(Layout.ROW, values, scales), lossy


class Projection:
    """`parts` matrices `[rows, columns]` per slot, zero-padded to whole blocks.

    Two parts (gate and up) alternate in blocks of 128 rows, making N rows in all. `values` is
    `[slots, K/128, N, 128]`, so that a tile is one run of memory. Within each 32 rows they are
    shuffled (`primitives.shuffled`) so that a tensor core leaves each thread 8 adjacent outputs.
    Everything else is in plain row order.

    Power-of-two scales are shifted into one per row, which leaves the GEMM's inner loop. A matrix
    that would lose by it stays as it is, and is called exact. The scales that a matrix does not
    use are 1, so a kernel that applies all of them is right for every slot.
    """

    def __init__(
        self,
        layout: Layout,
        ue8m0: bool,
        slots: int,
        shape: tuple[int, int],
        parts: int,
        bias: bool,
        device: torch.device,
    ) -> None:
        self.layout = layout
        self.rows, self.columns = shape
        self.n, self.k = parts * padded(self.rows), padded(self.columns)
        dtype = torch.bfloat16 if layout is Layout.BF16 else torch.uint8
        self.values = torch.empty(slots, self.k // BLOCK, self.n, BLOCK, dtype=dtype, device=device)
        self._shifts = layout is Layout.MX or (layout is Layout.BLOCK and ue8m0)

        def floats(wanted: bool, *shape: int) -> Tensor | None:
            return self.values.new_ones(slots, *shape, dtype=torch.float32) if wanted else None

        self.row_scales = floats(self._shifts or layout is Layout.ROW, self.n)
        self.block_scales = floats(layout is Layout.BLOCK, self.k // BLOCK, self.n // BLOCK)
        self.mx_scales: Tensor | None = None  # [slots, N, K/32], made for the first exact matrix
        self.bias = floats(bias, self.n)

    @property
    def tensors(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
        return self.values, self.row_scales, self.block_scales, self.mx_scales, self.bias

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors if tensor is not None)

    def put(self, slots: Sequence[int], part: int, matrix: Matrix, bias: Tensor | None) -> set[int]:
        """Store a stack of matrices. Returns the slots of the exact ones."""
        device, exact = self.values.device, set()
        step = max(STEP_ELEMENTS // (self.rows * self.columns), 1)
        for start in range(0, len(slots), step):
            index = torch.tensor(slots[start : start + step], device=device)
            piece = matrix[start : start + step].to(device)
            if self._shifts:
                exact |= self._put_shifted(index, part, piece)
            else:
                self._put_values(index, part, piece.values)
                self._put_scales(index, part, piece.layout, piece.scales)
        if self.bias is not None:
            bias = torch.zeros(len(slots), self.rows) if bias is None else bias
            self._put_rows(self.bias, torch.tensor(slots, device=device), part, bias.to(self.bias))
        return exact

    def _put_shifted(self, index: Tensor, part: int, matrix: Matrix) -> set[int]:
        shifted, lossy = shift_to_rows(matrix)
        assert matrix.scales is not None and shifted.scales is not None
        exact, keep = set(index[lossy].tolist()), lossy[:, None, None]
        values = shifted.values.view(torch.uint8)
        if exact:
            values = torch.where(keep, matrix.values.view(torch.uint8), values)
        if exact and self.layout is Layout.MX and self.mx_scales is None:
            shape = (len(self.values), self.n, self.k // MX_GROUP)
            self.mx_scales = self.values.new_full(shape, UNIT_EXPONENT)
        one = UNIT_EXPONENT if self.layout is Layout.MX else 1
        self._put_values(index, part, values)
        self._put_scales(index, part, Layout.ROW, torch.where(keep, 1, shifted.scales))
        self._put_scales(index, part, self.layout, torch.where(keep, matrix.scales, one))
        return exact

    def _put_scales(self, index: Tensor, part: int, layout: Layout, scales: Tensor | None) -> None:
        if scales is None:
            return
        if layout is Layout.ROW and self.row_scales is not None:
            self._put_rows(self.row_scales, index, part, scales.squeeze(-1))
        elif layout is Layout.BLOCK and self.block_scales is not None:
            blocks = padded(self.rows) // BLOCK
            self.block_scales.unflatten(2, (blocks, -1))[..., part][index] = scales.mT
        elif layout is Layout.MX and self.mx_scales is not None:
            scales = pad(scales, (0, self.k // MX_GROUP - scales.shape[-1]))
            self._put_rows(self.mx_scales, index, part, scales)

    def _put_values(self, index: Tensor, part: int, values: Tensor) -> None:
        blocks, steps = padded(self.rows) // BLOCK, self.k // BLOCK
        values = values.view(self.values.dtype)
        if values.shape[1:] != (blocks * BLOCK, self.k):
            values = pad(values, (0, self.k - self.columns, 0, blocks * BLOCK - self.rows))
        # Copied in 8-byte words. A block's row is 32a + 8q + 2j + b; q and j change places.
        words = (
            values.contiguous().view(torch.int64).view(len(index), blocks, 4, 4, 4, 2, steps, -1)
        )
        target = self.values.view(torch.int64).unflatten(2, (blocks, -1, 4, 4, 4, 2))
        target[:, :, :, part][index] = words.permute(0, 6, 1, 2, 4, 3, 5, 7)

    def _put_rows(self, target: Tensor, index: Tensor, part: int, rows: Tensor) -> None:
        """Write `[E, rows, ...]` into a part of `target` `[slots, N, ...]`."""
        blocks = padded(self.rows) // BLOCK
        rows = pad(rows, (0, 0) * (rows.ndim - 2) + (0, blocks * BLOCK - self.rows))
        target.unflatten(1, (blocks, -1, BLOCK))[:, :, part][index] = rows.unflatten(1, (-1, BLOCK))
