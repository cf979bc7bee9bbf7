"""vLLM's expert layer, computed by the pool."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator

from moeserve.errors import InvalidRequest
from moeserve.frontends.exchange import Exchange


class _NoReload(torch.nn.Module, WeightReloadValidator):
    def validate_weight_reload(self) -> None:
        raise InvalidRequest("reload_weights cannot reach the pool's experts; restart vLLM instead")


class PoolMethod(FusedMoEMethodBase):
    """vLLM routes and scales; this returns the weighted sum, and holds no weights."""

    # Data-parallel ranks call the pool on their own instead of gathering each other's tokens.
    supports_internal_mk = True
    mk_can_overlap_shared_experts = True

    def __init__(self, moe: Any, layer: int, exchange: Exchange) -> None:
        super().__init__(moe)
        self.layer, self.exchange = layer, exchange
        # vLLM sums the tensor-parallel ranks' results, so each takes its own tokens and leaves
        # zeros for the others'. Taking turns keeps them even when the batch ends in padding.
        group = get_tp_group()
        self.mine = slice(group.rank_in_group, None, group.world_size)

    def create_weights(self, layer: Any, *args: Any, **named: Any) -> None:
        layer.add_module("no_reload", _NoReload())
        for name in ("w13_weight", "w2_weight"):  # some models look these two up
            layer.register_parameter(name, torch.nn.Parameter(torch.empty(0), requires_grad=False))

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self,
        layer: Any,
        x: Tensor,  # [T, H]
        topk_weights: Tensor,  # [T, k]
        topk_ids: Tensor,  # [T, k]
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        mine = self.mine
        out = torch.empty_like(x) if mine.step == 1 else torch.zeros_like(x)
        sending = mine.start < len(x)
        if sending:
            padding = get_moe_padding_mask(len(x))
            padding = None if padding is None else padding[mine]
            self.exchange.send(self.layer, x[mine], topk_ids[mine], topk_weights[mine], padding)
        if shared_experts is not None:
            shared_experts(shared_experts_input, SharedExpertsOrder.MK_INTERNAL_OVERLAPPED)
        if sending:
            self.exchange.receive(out[mine])
        return out
