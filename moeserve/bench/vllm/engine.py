"""What runs in a worker process that holds one vLLM."""

import os
import statistics
import sys
import time
from typing import Any

_held: dict[str, Any] = {}


def prepare(address: str) -> None:
    """The slow imports. The plugin comes on if there is an `address`, which `load` can change."""
    os.environ.update(
        MOESERVE_ADDRESS=address,
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
    )
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to stdout
    from vllm import LLM, ModelRegistry
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

    ModelRegistry.register_model("Qwen3MoeForCausalLM", Qwen3MoeForCausalLM)  # spares a process
    _held["open"] = LLM


def load(address: str, options: dict[str, Any]) -> int:
    """Returns the bytes that the weights take."""
    os.environ["MOESERVE_ADDRESS"] = address
    _held["llm"] = llm = _held["open"](**options)
    return llm.collective_rpc(lambda worker: worker.model_runner.model_memory_usage)[0]


def step_ms(prompts: list[list[int]], steps: int) -> float:
    """A decoding step, or with no steps the prefill. The first of four rounds warms up."""

    def once() -> float:
        if not steps:
            return _generate_ms(prompts, 1)
        return (_generate_ms(prompts, 2 + steps) - _generate_ms(prompts, 2)) / steps

    return statistics.median([once() for _ in range(4)][1:])


def _generate_ms(prompts: list[list[int]], tokens: int) -> float:
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    start = time.perf_counter()
    _held["llm"].generate(inputs, sampling, use_tqdm=False)
    return (time.perf_counter() - start) * 1000
