"""One vLLM worker's use of the pool."""

from typing import Any

from moeserve.checkpoint.naming import is_routed_expert
from moeserve.checkpoint.source import Checkpoint
from moeserve.client import Client
from moeserve.errors import InvalidRequest
from moeserve.frontends.exchange import Exchange, HostExchange
from moeserve.frontends.handoff.mailbox import Capacity
from moeserve.frontends.layers import layer_of
from moeserve.frontends.vllm import options
from moeserve.spec.config import describe
from moeserve.spec.fields import section


def check_pool(model_config: Any) -> tuple[Checkpoint, Client]:
    checkpoint = Checkpoint.open(model_config.model, model_config.revision)
    if isinstance(overrides := model_config.hf_overrides, dict) and overrides:
        config = checkpoint.config
        text = {**section(config, "text_config"), **overrides, **section(overrides, "text_config")}
        if describe({**config, "text_config": text}) != checkpoint.stored:
            raise InvalidRequest("--hf-overrides cannot change the experts, which are the pool's")
    return checkpoint, options.target(checkpoint.fingerprint).connect()


class Worker:
    def __init__(self, config: Any) -> None:
        self._checkpoint, client = check_pool(config.model_config)
        self._spec = client.spec
        self._pipelined = config.parallel_config.pipeline_parallel_size > 1
        self._claimed: set[int] = set()
        self.exchange: Exchange
        if config.device_config.device.type == "cuda":
            from moeserve.frontends.handoff.stream import StreamExchange

            client.close()
            tokens = config.scheduler_config.max_num_batched_tokens
            capacity = Capacity(tokens, self._spec.hidden, self._spec.top_k)
            self.exchange = StreamExchange(options.target(client.fingerprint), capacity)
        else:
            self.exchange = HostExchange(client)

    def claim(self, name: str, experts: Any) -> int:
        """The pool's number for one of vLLM's expert layers."""
        spec, moe, layer = self._spec, experts.moe_config, layer_of(name)
        if layer is None or layer not in spec.layers:
            raise InvalidRequest(f"vLLM has experts at {name}, which the pool does not serve")
        if moe.is_lora_enabled:
            raise InvalidRequest(f"LoRA cannot reach {name}; take it out of --lora-target-modules")
        if experts.expert_map_manager.num_fused_shared_experts:
            raise InvalidRequest("shared experts cannot be fused with the pool's; turn that off")
        for what, theirs, ours in [
            ("expert count", moe.num_experts, spec.experts),
            ("top-k", moe.experts_per_token, spec.top_k),
            ("hidden size", moe.hidden_dim, spec.hidden),
            ("weight on input", experts.apply_router_weight_on_input, spec.weight_on_input),
        ]:
            if theirs != ours:
                raise InvalidRequest(f"{name} has {what} {theirs} in vLLM but {ours} in the pool")
        self._claimed.add(layer)
        return layer

    def in_pool(self, tensor: str) -> bool:
        """Whether vLLM can skip this tensor of the checkpoint."""
        return (
            is_routed_expert(self._checkpoint.stored, tensor) and layer_of(tensor) in self._claimed
        )

    def check_claimed(self) -> None:
        if not self._claimed and not self._pipelined:
            raise InvalidRequest("vLLM runs this model's experts in a way that bypasses the pool")
