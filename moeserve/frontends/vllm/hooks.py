"""Where the plugin attaches to vLLM.

vLLM's registry of replaceable layers goes by exact class name, and has nothing for options or
loading. Wrapping these few methods covers every subclass and every family's loader.
"""

import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger
from vllm.lora.model_manager import LoRAModelManager
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from moeserve.errors import InvalidRequest
from moeserve.frontends.vllm import options
from moeserve.frontends.vllm.method import PoolMethod
from moeserve.frontends.vllm.worker import Worker, check_pool

logger = init_logger("vllm.moeserve")  # under vLLM's name, to be printed by its handlers

# Set while the pool's model is built.
_building: ContextVar[Worker | None] = ContextVar("moeserve", default=None)


def create_engine_config(original: Callable, args: Any, *rest: Any, **named: Any) -> Any:
    options.refuse_conflicts(args)
    changes = options.adapt(args, os.environ)
    config = original(args, *rest, **named)
    # Workers check again; here a mistake stops vLLM before it starts any.
    check_pool(config.model_config)[1].close()
    address = os.environ["MOESERVE_ADDRESS"]
    logger.info("; ".join([f"moeserve: routed experts run at {address}", *changes]))
    return config


def load_model(
    original: Callable, loader: Any, vllm_config: Any, model_config: Any, *rest: Any, **named: Any
) -> Any:
    if model_config.runner_type == "draft":  # multi-token prediction too: its experts stay in vLLM
        return original(loader, vllm_config, model_config, *rest, **named)
    worker = loader.moeserve_worker = Worker(vllm_config)
    outer = _building.set(worker)
    try:
        model = original(loader, vllm_config, model_config, *rest, **named)
    finally:
        _building.reset(outer)
    worker.check_claimed()
    return model


def get_weights_iterator(original: Callable, loader: Any, source: Any) -> Iterator:
    worker = getattr(loader, "moeserve_worker", None)
    if worker is None:
        return original(loader, source)
    unused = source.is_unused_weight or (lambda name: False)
    source = replace(source, is_unused_weight=lambda name: worker.in_pool(name) or unused(name))
    return (item for item in original(loader, source) if not worker.in_pool(item[0]))


def get_quant_method(original: Callable, experts: Any, prefix: str, quant: Any, moe: Any) -> Any:
    if (worker := _building.get()) is None:
        return original(experts, prefix, quant, moe)
    return PoolMethod(moe, worker.claim(prefix, experts), worker.exchange)


def select_forward(original: Callable, runner: Any) -> Callable:
    """On a CPU vLLM lets torch.compile trace into the experts; a network call must stay opaque."""
    if not isinstance(runner.routed_experts.quant_method, PoolMethod):
        return original(runner)
    ops = torch.ops.vllm
    return ops.moe_forward if runner.shared_experts is None else ops.moe_forward_shared


def add_adapter(original: Callable, manager: Any, adapter: Any) -> Any:
    """vLLM would skip an adapter's expert weights and apply the rest."""
    for name in adapter.loras:
        if "experts" in name.split("."):
            raise InvalidRequest(f"LoRA cannot reach the pool's experts, and this adapts {name}")
    return original(manager, adapter)


HOOKS: list[tuple[type, str, Callable]] = [
    (EngineArgs, "create_engine_config", create_engine_config),
    (BaseModelLoader, "load_model", load_model),
    (DefaultModelLoader, "_get_weights_iterator", get_weights_iterator),
    (RoutedExperts, "_get_quant_method", get_quant_method),
    (MoERunner, "_select_forward", select_forward),
    (LoRAModelManager, "_add_adapter", add_adapter),
]


def _wrapped(original: Callable, hook: Callable) -> Callable:
    return wraps(original)(lambda *args, **named: hook(original, *args, **named))


def install() -> None:
    for owner, name, hook in HOOKS:
        setattr(owner, name, _wrapped(getattr(owner, name), hook))
