"""An expert layer on a GPU: its scratch memory, and the kernels in order."""

from dataclasses import replace

import torch
from torch import Tensor

from moeserve.kernels.arena import Projection
from moeserve.kernels.combine import combine
from moeserve.kernels.gemm import run_gemm
from moeserve.kernels.gemv import run_gemv
from moeserve.kernels.gpu import Gpu
from moeserve.kernels.problem import Gemm, Operands, activation_type, describe_gemm, scale_stride
from moeserve.kernels.route import COUNTER_STRIDE, Routing, most_blocks, quantize_tokens, sort_pairs
from moeserve.kernels.tiles import Kernel, Tile, expert_tiles
from moeserve.spec.memory import padded
from moeserve.spec.model import ModelSpec


class Scratch:
    """What lies between the kernels, for up to `tokens` tokens of any layer. It never moves."""

    def __init__(self, spec: ModelSpec, width: int, tokens: int, device: torch.device) -> None:
        def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device)

        pairs, width = tokens * spec.top_k, padded(width)
        self.tokens = tokens
        self.h = empty(pairs, width, dtype=torch.float16)
        self.h_scales = empty(pairs, scale_stride(width))
        self.x = empty(tokens, padded(spec.hidden), dtype=torch.float16)
        self.y = empty(pairs, spec.hidden, dtype=torch.bfloat16)
        self.token_scales, self.row_scales = empty(tokens), empty(pairs)
        self.ranks, self.pairs, self.written = (empty(pairs, dtype=torch.int32) for _ in range(3))
        self.blocks = empty(1 + most_blocks(pairs, spec.experts, 16), 4, dtype=torch.int32)
        self.counters = empty(spec.experts, COUNTER_STRIDE.value, dtype=torch.int32).zero_()

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, Tensor))


def launch(operands: Operands, rows: int, blocks: int, gemm: Gemm, tile: Tile, gpu: Gpu) -> None:
    if tile.kernel is Kernel.HOPPER:
        from moeserve.kernels.hopper.gemm import run_hopper_gemm

        run_hopper_gemm(operands, rows, blocks, gemm, tile, gpu.processors)
    else:
        run_gemm(operands, rows, blocks, gemm, tile)


class FusedExperts:
    """Runs any layer whose experts lie in `gate_up` and `down`; a `shard.store.Program`."""

    def __init__(
        self,
        spec: ModelSpec,
        gate_up: Projection,
        down: Projection,
        slots: Tensor,  # [layers, E] int32
        share: float,  # of the experts, that the slots can hold
        scratch: Scratch,
        gpu: Gpu,
        exact: bool,
        fp8_activations: bool,
    ) -> None:
        self._slots, self._share, self._scratch, self._gpu = slots, share, scratch, gpu
        dtype = activation_type(down.layout, gpu, exact, fp8_activations)
        first, self._down = (
            replace(
                describe_gemm(weights, gpu, exact, fp8_activations),
                top_k=spec.top_k,
                weight_on_input=spec.weight_on_input,
            )
            for weights in (gate_up, down)
        )
        self._gate_up = replace(first, activation=spec.activation)
        s, x, h = scratch, scratch.x.view(dtype), scratch.h.view(dtype)
        rows = (s.pairs, s.blocks, s.written)
        self._first = Operands(x, s.row_scales, *gate_up.tensors, h, s.h_scales, *rows)
        self._second = Operands(h, s.h_scales, *down.tensors, s.y, None, *rows)

    def __call__(
        self, layer: Tensor, hidden: Tensor, ids: Tensor, weights: Tensor, out: Tensor
    ) -> None:
        hidden, ids, weights = hidden.contiguous(), ids.contiguous(), weights.contiguous()
        counters, ranks, step = self._scratch.counters, self._scratch.ranks, self._scratch.tokens
        with torch.cuda.device_of(hidden):
            for start in range(0, len(hidden), step):
                part = slice(start, start + step)
                routing = Routing(layer, self._slots, ids[part], weights[part], counters, ranks)
                self._run(routing, hidden[part], out[part])

    def _run(self, routing: Routing, hidden: Tensor, out: Tensor) -> None:
        s, gate_up, down, gpu = self._scratch, self._gate_up, self._down, self._gpu
        experts, pairs = self._slots.shape[1], routing.ids.numel()
        first, second = expert_tiles(gate_up, down, len(hidden), experts, self._share, gpu)
        if first.kernel is Kernel.GEMV:
            h = s.h.view(torch.bfloat16)
            run_gemv(self._first._replace(a=hidden, out=h), routing, gate_up, first)
            run_gemv(self._second._replace(a=h, out=out), routing, down, second)
            return
        blocks = most_blocks(pairs, experts, first.height)
        quantize_tokens(hidden, self._first.a, s.token_scales, gate_up, routing)
        sort_pairs(routing, s.token_scales, self._first, gate_up, first.height)
        launch(self._first, pairs, blocks, gate_up, first, gpu)
        launch(self._second, pairs, blocks, down, second, gpu)
        combine(s.y, out, routing, down)
