"""The kernel and its launcher."""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from moeserve.kernels.hopper.loader import load
from moeserve.kernels.hopper.multiplier import multiply
from moeserve.kernels.hopper.ring import LINES, OPERAND, make_ring
from moeserve.kernels.primitives import follow
from moeserve.kernels.problem import Gemm, Operands
from moeserve.kernels.quant import FP8
from moeserve.kernels.tiles import Tile


@gluon.jit(do_not_specialize=["rows"])
def _hopper_kernel(
    weights: tma.tensor_descriptor, o: Operands, rows: gl.int32, G: gl.constexpr, T: gl.constexpr
) -> None:
    """One program stays on each processor and walks tiles of 256 outputs. One warp group loads;
    one or two others multiply 64 lines each."""
    GROUPS: gl.constexpr = T.height * G.planes // LINES
    ring = make_ring(T.stages, GROUPS)
    if not G.down:
        follow(G.chains)
    if GROUPS == 1:
        gl.warp_specialize(
            [(multiply, (o, ring, 0, G, T)), (load, (weights, o, ring, rows, G, T))], [4], [232]
        )
    else:
        gl.warp_specialize(
            [
                (multiply, (o, ring, 0, G, T)),
                (multiply, (o, ring, 1, G, T)),
                (load, (weights, o, ring, rows, G, T)),
            ],
            [4, 4],
            [224, 56],
        )


def run_hopper_gemm(
    operands: Operands, rows: int, blocks: int, gemm: Gemm, tile: Tile, processors: int
) -> None:
    lines = operands.w.view(FP8).flatten(0, 2)
    weights = TensorDescriptor.from_tensor(lines, [tile.width, tile.depth], OPERAND.value)
    programs = min(blocks * triton.cdiv(gemm.n, tile.width), processors)
    _hopper_kernel[(programs,)](weights, operands, rows, gemm, tile, **gemm.options)
