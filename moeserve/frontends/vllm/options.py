"""The plugin's environment variables, and what they mean for vLLM's own options."""

import math
import os
from collections.abc import MutableMapping
from typing import Any

from moeserve.errors import InvalidRequest
from moeserve.frontends.target import TIMEOUT, Target

MARGIN = 60  # seconds by which vLLM's timeouts outlast ours, so that ours names the cause
LOAD_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "dummy")

# Ways to place or overlap vLLM's own experts. Without them the answers are the same.
SWITCHED_OFF = {
    "enable_expert_parallel": False,
    "enable_eplb": False,
    "enable_dbo": False,
    "ubatch_size": 0,
    "monokernel": False,
    "moe_backend": "auto",
}
REFUSED = {
    "enable_elastic_ep": "the pool scales with `moeserve scale`",
    "enable_fault_tolerance": "it needs vLLM's expert parallelism",
    "weight_transfer_config": "the pool's experts would keep their old weights",
}
# vLLM's timeouts, and their values when unset.
TIMEOUTS = {"distributed_timeout_seconds": 600, "cpu_distributed_timeout_seconds": 1800}
STEP_TIMEOUT = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", 300
RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"


def timeout() -> float:
    text = os.environ.get("MOESERVE_TIMEOUT") or str(TIMEOUT)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86400:
        raise InvalidRequest(f"MOESERVE_TIMEOUT is {text!r}; give seconds, above 0 and up to 86400")
    return seconds


def target(fingerprint: str) -> Target:
    route = os.environ.get("MOESERVE_ROUTE") or "auto"
    return Target(os.environ["MOESERVE_ADDRESS"], fingerprint, route, timeout())


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def refuse_conflicts(args: Any) -> None:
    """`args` is vLLM's `EngineArgs`."""
    for name, reason in REFUSED.items():
        if getattr(args, name):
            raise InvalidRequest(f"{_flag(name)} cannot be used with moeserve: {reason}")
    if args.prefill_context_parallel_size > 1:
        raise InvalidRequest("--prefill-context-parallel-size cannot be used with moeserve")
    if args.load_format not in LOAD_FORMATS:
        raise InvalidRequest(
            f"--load-format {args.load_format} cannot be used with moeserve; "
            f"use one of {', '.join(LOAD_FORMATS)}"
        )
    if args.enable_lora and not args.lora_target_modules:
        raise InvalidRequest(
            "LoRA cannot reach the pool's experts; name the other modules, for example "
            "--lora-target-modules qkv_proj o_proj"
        )


def adapt(args: Any, environment: MutableMapping[str, str]) -> list[str]:
    """Make vLLM's options agree with the pool, and list the changes."""
    changes = []
    for name, off in SWITCHED_OFF.items():
        if getattr(args, name) != off:
            setattr(args, name, off)
            changes.append(f"{_flag(name)} is off")
    args.eplb_config.num_redundant_experts = 0

    needed = math.ceil(timeout()) + MARGIN
    for name, default in TIMEOUTS.items():
        if (getattr(args, name) or default) < needed:
            setattr(args, name, needed)
            changes.append(f"{_flag(name)} is {needed}")
    name, default = STEP_TIMEOUT
    if int(environment.get(name, default)) < needed:
        environment[name] = str(needed)
        changes.append(f"{name} is {needed}")

    environment[RAY_PREFIXES] = f"{environment.get(RAY_PREFIXES, '')},MOESERVE_".lstrip(",")
    # Part of the compile cache's key: stock vLLM pads some models' hidden states, and we do not.
    args.additional_config = {**args.additional_config, "moeserve": True}
    return changes
