"""Which kernel runs a GEMM, and with what tile: rules on the shape and the GPU, never tuning."""

from dataclasses import dataclass, replace
from enum import Enum

from moeserve.kernels.gpu import Gpu
from moeserve.kernels.problem import Gemm


GEMV_TOKENS = 1


class Kernel(Enum):
    GEMV = "gemv"
    PORTABLE = "portable"
    HOPPER = "hopper"


@dataclass(frozen=True)
class Tile:
    kernel: Kernel
    height: int  # rows, which are tokens
    width: int  # outputs
    depth: int  # inputs per step
    warps: int
    stages: int
    even_waves: bool = True
    early: int = 0


def expert_tiles(
    gate_up: Gemm, down: Gemm, tokens: int, experts: int, sizes: tuple[int, int], gpu: Gpu
) -> tuple[Tile, Tile]:
    if tokens <= GEMV_TOKENS:
        return Tile(Kernel.GEMV, 1, 4, 2048, 4, 1), Tile(Kernel.GEMV, 1, 8, 2048, 4, 1, early=64)
    rows = tokens * gate_up.top_k / experts
    if gpu.capability == 90 and sizes == (1, 1):
        tile = Tile(Kernel.HOPPER, 128, 256, 128, 4, 4)
        if rows <= 40:
            tile = replace(tile, height=64, stages=5)
        return tile, tile
    height = 16 if rows <= 12 else 32 if rows <= 24 else 64
    return Tile(Kernel.PORTABLE, height, 128, 64, 8, 3), Tile(
        Kernel.PORTABLE, height, 128, 64, 4, 3
    )


def linear_tile(gemm: Gemm, rows: int, sizes: tuple[int, int], gpu: Gpu) -> Tile:
    if gpu.capability == 90 and sizes == (1, 1) and rows >= 256:
        return Tile(Kernel.HOPPER, 128, 256, 128, 4, 4)
    return Tile(Kernel.PORTABLE, 16 if rows <= 16 else 64, 64, 64, 4, 4)
