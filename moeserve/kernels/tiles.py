"""Which kernel runs a GEMM, and with what tile: rules on the shape and the GPU, never tuning."""

from dataclasses import dataclass
from enum import Enum

from moeserve.kernels.gpu import Gpu
from moeserve.kernels.problem import Gemm

GEMV_TOKENS = 4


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
    overlap: bool = False  # the down GEMM starts before the gate/up GEMM has ended


def _gemv_tiles(gate_up: Gemm, down: Gemm) -> tuple[Tile, Tile]:
    """A warp takes 512 inputs. Each step costs a latency, so small layers are read in one."""

    def tile(width: int, inputs: int, most: int) -> Tile:
        depth = min(max(1 << (inputs - 1).bit_length(), 512), most)
        return Tile(Kernel.GEMV, 1, width, depth, depth // 512, 1)

    inputs = down.top_k * down.k
    if inputs > 8192:
        return tile(2, gate_up.k, 4096), tile(2, inputs, 4096)
    narrow = down.n > 4096
    return tile(4, gate_up.k, 8192), tile(4, inputs, 2048) if narrow else tile(8, inputs, 8192)


def _hopper_tile(gemm: Gemm, rows: float) -> Tile:
    """Overlapping the GEMMs costs each tile a fence, which pays only while tiles are few."""
    lines = rows * gemm.planes
    if lines <= 40:
        return Tile(Kernel.HOPPER, 64 // gemm.planes, 256, 128, 4, 5, overlap=True)
    return Tile(Kernel.HOPPER, 128 // gemm.planes, 256, 128, 4, 4, overlap=lines <= 256)


def _portable_tile(gemm: Gemm, height: int, width: int, depth: int, stages: int, gpu: Gpu) -> Tile:
    """The wanted tile, with as many of its stages as fit in shared memory."""
    outputs = width * (2 if gemm.gated else 1)
    stage = depth * (outputs * gemm.weight_bytes + height * gemm.activation_bytes)
    # Weights that are converted may pass through shared memory once more.
    converted = depth * outputs * 2 if gemm.weight_bytes < gemm.activation_bytes else 0
    fit = (gpu.shared_memory - converted - 2048) // stage
    if fit < 2:
        return _portable_tile(gemm, height, width, depth // 2, stages, gpu)
    warps = 8 if outputs * height >= 256 * 16 and width >= 128 else 4
    return Tile(Kernel.PORTABLE, height, width, depth, warps, min(stages, fit))


def _height(rows: float) -> int:
    return 16 if rows <= 12 else 32 if rows <= 24 else 64


def _has_hopper_kernel(gemm: Gemm, gpu: Gpu) -> bool:
    return gpu.capability == 90 and gemm.activation_bytes == 1


def expert_tiles(
    gate_up: Gemm, down: Gemm, tokens: int, experts: int, gpu: Gpu
) -> tuple[Tile, Tile]:
    """The two GEMMs' tiles, which share a kernel and a height."""
    # Unsorted tokens read a shared expert twice, so they must be unlikely to share one.
    if tokens <= GEMV_TOKENS and (tokens - 1) * gate_up.top_k * 4 <= experts:
        return _gemv_tiles(gate_up, down)
    rows = tokens * gate_up.top_k / experts
    if _has_hopper_kernel(down, gpu):
        return _hopper_tile(gate_up, rows), _hopper_tile(down, rows)
    depth = 128 // down.activation_bytes
    first, second = (_portable_tile(g, _height(rows), 128, depth, 3, gpu) for g in (gate_up, down))
    return first, second


def linear_tile(gemm: Gemm, rows: int, gpu: Gpu) -> Tile:
    """The largest tile that still gives most processors one."""

    def fills(height: int, width: int) -> bool:
        return -(-rows // height) * -(-gemm.n // width) >= 0.7 * gpu.processors

    if _has_hopper_kernel(gemm, gpu) and (gemm.planes == 2 or fills(64, 256)):
        return _hopper_tile(gemm, rows if fills(128, 256) and rows > 64 else 0)
    sizes = [(64, 128), (64, 64), (32, 64), (16, 64), (16, 32)]
    useful = [size for size in sizes if size[0] <= _height(rows * 0.75)]
    height, width = next((size for size in useful if fills(*size)), sizes[-1])
    return _portable_tile(gemm, height, width, 128, 4 if width == 128 else 8, gpu)
