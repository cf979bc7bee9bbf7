"""Which kernel runs a GEMM, and with what tile: rules on the shape and the GPU, never tuning."""

from dataclasses import dataclass, replace
from enum import Enum

from moeserve.kernels.gpu import Gpu
from moeserve.kernels.problem import Gemm

GEMV_TOKENS = 4
LISTED_CHOICES = 16  # the most that the GEMV kernels can list, at 4 bits each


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
    listed: bool = False  # GEMV: walk only those of a token's experts that the shard holds
    registers: int | None = None  # a thread's; left alone, ptxas saves some by loading in turn


def _gemv_tiles(gate_up: Gemm, down: Gemm, held: float, gpu: Gpu) -> tuple[Tile, Tile]:
    """A warp takes 512 inputs. Each step costs a latency, so small layers are read in one."""

    def tile(width: int, inputs: int, most: int) -> Tile:
        depth = min(max(1 << (inputs - 1).bit_length(), 512), most)
        return Tile(Kernel.GEMV, 1, width, depth, depth // 512, 1)

    listed = 2 * round(held) < down.top_k <= LISTED_CHOICES
    inputs = down.k * (round(held) if listed else down.top_k)
    if inputs > 8192:
        first, second = tile(2, gate_up.k, 4096), tile(2, inputs, 4096)
    else:
        first = tile(4, gate_up.k, 8192)
        second = tile(4, inputs, 2048) if down.n > 4096 else tile(8, inputs, 8192)
    # Gate/up takes listed experts in turn, so one of them must fill the GPU.
    fills = gate_up.n // 2 // first.width * first.warps >= 32 * gpu.processors
    return replace(first, listed=listed and fills, registers=64), replace(second, listed=listed)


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
    gate_up: Gemm, down: Gemm, tokens: int, experts: int, share: float, gpu: Gpu
) -> tuple[Tile, Tile]:
    """The two GEMMs' tiles, which share a kernel and a height. The shard holds a `share` of the
    experts, and gets only tokens that chose one of them."""
    held = gate_up.top_k * share / (1 - (1 - share) ** gate_up.top_k)
    rows = held / (experts * share)  # that a token adds to each expert
    # Unsorted tokens read a shared expert twice, so they must be unlikely to share one.
    if tokens <= GEMV_TOKENS and (tokens - 1) * rows <= 0.25:
        return _gemv_tiles(gate_up, down, held, gpu)
    rows *= tokens
    if _has_hopper_kernel(down, gpu):
        return _hopper_tile(gate_up, rows), _hopper_tile(down, rows)
    depth = 128 // down.activation_bytes
    first, second = (_portable_tile(g, _height(rows), 128, depth, 3, gpu) for g in (gate_up, down))
    return first, second


def _hopper_spans(gemm: Gemm, rows: int, gpu: Gpu) -> list[tuple[slice, Tile]]:
    """Tall tiles, but short ones for a last wave that would leave half the processors idle."""
    short, tall = _hopper_tile(gemm, 0), _hopper_tile(gemm, rows=512)
    across = -(-gemm.n // tall.width)
    waves = -(-rows // tall.height) * across // gpu.processors
    edge = min(waves * gpu.processors // across * tall.height, rows)
    if -(-(rows - edge) // short.height) * across > gpu.processors:
        edge = rows if rows > short.height else 0
    spans = [(slice(0, edge), tall), (slice(edge, rows), short)]
    return [(span, tile) for span, tile in spans if span.start < span.stop]


def linear_tiles(gemm: Gemm, rows: int, gpu: Gpu) -> list[tuple[slice, Tile]]:
    """A tile for each span of the rows: the largest that still gives most processors one."""

    def count(height: int, width: int) -> int:
        return -(-rows // height) * -(-gemm.n // width)

    sizes = [(64, 128), (64, 64), (32, 64), (16, 64), (16, 32)]
    # Only the smallest tiles, with a processor or half of one each, beat Hopper's own kernel.
    if _has_hopper_kernel(gemm, gpu):
        if gemm.planes == 2 or count(*sizes[-1]) > 1.75 * gpu.processors:
            return _hopper_spans(gemm, rows, gpu)
        sizes = sizes[-1:]
    useful = [size for size in sizes if size[0] <= _height(rows * 0.75)]
    filling = (size for size in useful if count(*size) >= 0.7 * gpu.processors)
    height, width = next(filling, sizes[-1])
    stages = 4 if width == 128 else 8
    return [(slice(0, rows), _portable_tile(gemm, height, width, 128, stages, gpu))]
