"""Compiles what a GPU would run, and checks its shared memory: `compile_all CAPABILITY [all]`."""

import sys
from dataclasses import replace

import torch

from moeserve.bench.shapes import Shape, random_batch, random_matrix, random_weights
from moeserve.kernels.dense import FusedLinear
from moeserve.kernels.quant import QuantFP8
from moeserve.shard.gpu_store import GpuStore
from moeserve.spec.model import Activation
from moeserve.spec.scheme import Format, Layout, Scheme
from tests.kernels.offline import SHARED_MEMORY, compile_for

CPU = torch.device("cpu")
SHAPE = Shape(8, 2, 2304, 256)


def launch_experts(spec, counts, exact=False):
    layout = spec.layers[0].layout
    store = GpuStore(spec, spec.intermediate, {layout: spec.experts}, CPU, max(counts))
    if exact:
        weights = random_weights(spec, layout)
        weights.gate.scales[..., 0] -= 30
        store.put(0, range(spec.experts), weights)
    for tokens in counts:
        batch = random_batch(spec, tokens)
        store.program(0)(torch.zeros(1, dtype=torch.int32), *batch, torch.empty_like(batch[0]))


def launch_all(thorough):
    mx = SHAPE.spec(Scheme(Format.MXFP8))
    launch_experts(SHAPE.spec(Scheme(Format.FP8_BLOCK)), [1, 16, 2048] if thorough else [1, 2048])
    launch_experts(SHAPE.spec(Scheme(Format.BF16, fp8_activations=False)), [2048])
    launch_experts(mx, [2048], exact=True)
    if thorough:
        launch_experts(SHAPE.spec(Scheme(Format.FP8_BLOCK, fp8_activations=False)), [16])
        launch_experts(replace(mx, bias=True, activation=Activation(7, 1.702, 1)), [1, 512])
        launch_experts(Shape(8, 8, 7168, 1152).spec(Scheme(Format.MXFP8), layers=8), [1])
        x = torch.randn(8192, 512).bfloat16()
        linear = FusedLinear(random_matrix(Layout.ROW, 1, 512, 512, CPU)[0], None, True, CPU)
        linear(x), linear(x[:1])
        for granularity in ("tensor", "group"):
            QuantFP8(granularity).forward_triton(x)


if __name__ == "__main__":
    capability = int(sys.argv[1])
    compiled = compile_for(capability)
    launch_all(thorough="all" in sys.argv)
    for kernel in compiled.values():
        used = kernel.metadata.shared
        assert used <= SHARED_MEMORY[capability], f"{kernel.name} needs {used} bytes"
        print(
            kernel.name,
            *sorted({"wgmma", "tcgen05", "mma"} & set(kernel.asm["ptx"].replace(".", " ").split())),
        )
