"""vLLM's own expert layer on given weights: the peer that the kernels are timed beside."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from moeserve.kernels.weights import ExpertWeights
from moeserve.spec.model import ModelSpec
from moeserve.spec.scheme import BLOCK, Format

BACKENDS = {Format.FP8_BLOCK: ("triton", "deep_gemm"), Format.MXFP8: ("humming",)}


@cache
def _join_world_of_one() -> tempfile.TemporaryDirectory[str]:
    """vLLM's layers need its process groups. The folder must outlive them."""
    from vllm import distributed
    from vllm.v1.worker.workspace import init_workspace_manager

    folder = tempfile.TemporaryDirectory()
    distributed.init_distributed_environment(1, 0, f"file://{folder.name}/rendezvous", 0, "gloo")
    distributed.initialize_model_parallel()
    init_workspace_manager(torch.device("cuda"))
    return folder


def _fill(layer: torch.nn.Module, weights: ExpertWeights) -> None:
    for name, parameter in layer.named_parameters():
        matrices = (weights.gate, weights.up) if name.startswith("w13") else (weights.down,)
        field = "scales" if "scale" in name else "values"
        for part, matrix in zip(parameter.data.chunk(len(matrices), 1), matrices, strict=True):
            part.copy_(getattr(matrix, field))


@contextmanager
def vllm_layer(
    spec: ModelSpec, weights: ExpertWeights, backend: str
) -> Iterator[Callable[[Tensor, Tensor, Tensor], Tensor]]:
    """A function of hidden states, ids and weights. All such layers share a workspace, which moves
    as it grows: call each on a batch before capturing any of them in a CUDA graph."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config
    from vllm.model_executor.layers.quantization.modelopt import ModelOptMxFp8Config
    from vllm.utils.torch_utils import set_default_torch_dtype

    config = VllmConfig()
    config.kernel_config.moe_backend = backend
    with set_current_vllm_config(config):
        _join_world_of_one()
        if spec.layers[0].format is Format.MXFP8:
            quantization = ModelOptMxFp8Config(True, None, [])
        else:
            quantization = Fp8Config(True, "dynamic", weight_block_size=[BLOCK, BLOCK])
        with torch.device("cuda"), set_default_torch_dtype(torch.bfloat16):
            layer = FusedMoEFactory(
                *(spec.experts, spec.top_k, spec.hidden, spec.intermediate),
                params_dtype=torch.bfloat16,
                quant_config=quantization,
                prefix="peer",
            ).routed_experts
            _fill(layer, weights)
            layer.quant_method.process_weights_after_loading(layer)

        def forward(hidden: Tensor, ids: Tensor, topk_weights: Tensor) -> Tensor:
            with set_forward_context(None, config, num_tokens=len(hidden)), torch.inference_mode():
                return layer.forward_modular(hidden, topk_weights, ids)

        yield forward
