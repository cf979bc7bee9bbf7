"""Expert shapes, and random weights and batches of them, for benchmarks and tests alike."""

from typing import NamedTuple

import torch
from torch import Tensor

from moeserve.errors import InvalidRequest
from moeserve.kernels.quant import FP8, FP8_MAX
from moeserve.kernels.weights import ExpertWeights, Matrix
from moeserve.spec.memory import padded
from moeserve.spec.model import ModelSpec
from moeserve.spec.scheme import BLOCK, MX_GROUP, Layout, Scheme


class Shape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    intermediate: int

    def spec(self, scheme: Scheme, layers: int = 1) -> ModelSpec:
        return ModelSpec("random", *self, dict.fromkeys(range(layers), scheme))


SHAPES = {
    "qwen3-30b": Shape(128, 8, 2048, 768),
    "dsv3-ep8": Shape(32, 2, 7168, 2048),
    "dsv3-tp8": Shape(256, 8, 7168, 256),
    "mixtral": Shape(8, 2, 4096, 14336),
    "deepseek-v3": Shape(256, 8, 7168, 2048),
    "qwen3-235b": Shape(128, 8, 4096, 1536),
    "qwen3-next": Shape(512, 10, 2048, 512),
    "glm-4.5-air": Shape(128, 8, 4096, 1408),
    "gpt-oss-20b": Shape(32, 4, 2880, 2880),
    "granite-1b": Shape(32, 8, 1024, 512),
}


def parse_shape(text: str) -> Shape:
    if text in SHAPES:
        return SHAPES[text]
    sizes = [int(size) if size.strip().isdecimal() else 0 for size in text.split(",")]
    if len(sizes) != 4 or min(sizes) < 1 or sizes[1] > sizes[0]:
        raise InvalidRequest(
            f"shape {text!r} is neither E,k,H,I (positive, with k at most E) "
            f"nor one of {', '.join(SHAPES)}"
        )
    return Shape(*sizes)


def random_matrix(layout: Layout, count: int, n: int, k: int, device: torch.device | str) -> Matrix:
    """Gaussian weights near `k ** -0.5`, whose neighbouring scales clearly differ."""
    size, dtype = (k**-0.5, torch.bfloat16) if layout is Layout.BF16 else (100, FP8)
    values = torch.empty(count, n, k, dtype=dtype, device=device)
    for part in values.split(max((1 << 26) // (n * k), 1)):
        part.copy_(torch.randn(part.shape, device=device).mul_(size).clamp_(-FP8_MAX, FP8_MAX))
    if layout is Layout.BF16:
        return Matrix(layout, values)
    grid = {
        Layout.BLOCK: (padded(n) // BLOCK, padded(k) // BLOCK),
        Layout.ROW: (n, 1),
        Layout.MX: (n, -(-k // MX_GROUP)),
    }[layout]
    scales = k**-0.5 / size * 2 ** (2 * torch.rand(count, *grid, device=device) - 1)
    if layout is Layout.MX:
        scales = (scales.log2().round() + 127).to(torch.uint8)
    return Matrix(layout, values, scales)


def random_weights(
    spec: ModelSpec, layout: Layout, device: torch.device | str = "cpu"
) -> ExpertWeights:
    e, h, i = spec.experts, spec.hidden, spec.intermediate
    matrices = [random_matrix(layout, e, n, k, device) for n, k in ((i, h), (i, h), (h, i))]
    biases = [torch.randn(e, n, device=device) / 4 if spec.bias else None for n in (i, i, h)]
    return ExpertWeights(matrices[0], matrices[1], matrices[2], *biases)


def random_batch(
    spec: ModelSpec, tokens: int, device: torch.device | str = "cpu", skew: float = 0.0
) -> tuple[Tensor, Tensor, Tensor]:
    """Hidden states, ids and weights. An expert's popularity is its rank to the power `-skew`."""
    hidden = torch.randn(tokens, spec.hidden, device=device).bfloat16()
    popularity = torch.arange(1, spec.experts + 1, device=device) ** -float(skew)
    ids = torch.multinomial(popularity.expand(tokens, -1), spec.top_k)
    return hidden, ids.int(), torch.randn(tokens, spec.top_k, device=device).softmax(-1)
