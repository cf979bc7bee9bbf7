"""vLLM with the pool beside stock vLLM, on one GPU and the same random checkpoint.

`python -m moeserve.bench.frontends.vllm_steps` prints a JSON line for memory and for each batch.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from moeserve.bench.frontends.checkpoint import VOCABULARY, write_model
from moeserve.bench.frontends.sharing import turn_us
from moeserve.bench.service import floors
from moeserve.bench.service.pool import ProcessPool, even_placement
from moeserve.bench.service.worker import Worker
from moeserve.bench.shapes import parse_shape
from moeserve.checkpoint.source import Checkpoint
from moeserve.spec.scheme import Format

ALLOWANCE_US = 30  # per layer, beyond twice a bare exchange and copy
_SHORT_PROMPT = 8
_engine: dict[str, Any] = {}  # in a worker: its vLLM


def _prepare(address: str) -> None:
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
    _engine["open"] = LLM


def _load(address: str, options: dict[str, Any]) -> int:
    """Returns the bytes that the weights take."""
    os.environ["MOESERVE_ADDRESS"] = address
    _engine["llm"] = llm = _engine["open"](**options)
    return llm.collective_rpc(lambda worker: worker.model_runner.model_memory_usage)[0]


def _generate_ms(prompts: list[list[int]], tokens: int) -> float:
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    start = time.perf_counter()
    _engine["llm"].generate(inputs, sampling, use_tqdm=False)
    return (time.perf_counter() - start) * 1000


def _step_ms(prompts: list[list[int]], steps: int) -> float:
    """A decoding step, or with no steps the prefill. The first of four rounds warms up."""

    def once() -> float:
        if not steps:
            return _generate_ms(prompts, 1)
        return (_generate_ms(prompts, 2 + steps) - _generate_ms(prompts, 2)) / steps

    return statistics.median([once() for _ in range(4)][1:])


def _report(**figures: Any) -> None:
    rounded = {name: round(x, 2) if isinstance(x, float) else x for name, x in figures.items()}
    print(json.dumps(rounded), flush=True)


def main(
    shape: str = "qwen3-30b",
    layers: int = 48,
    format: Format = Format.FP8_BLOCK,
    vocabulary: int = VOCABULARY,
    batches: str = "1,32,128",
    prefill: int = 4096,
    steps: int = 32,
    engine: Annotated[str, typer.Option(help="JSON: more options for both engines.")] = "{}",
) -> None:
    sizes, experts = [int(size) for size in batches.split(",")], parse_shape(shape)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stock, pooled, helper = (stack.enter_context(Worker()) for _ in range(3))
        imports = [stock.start(_prepare, ""), pooled.start(_prepare, "pending")]
        write_model(folder, experts, layers, format, vocabulary)
        options = {
            "model": str(folder),
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "max_num_seqs": max(sizes),
            "max_model_len": prefill + 128,
            "max_num_batched_tokens": prefill + 128,
            # Fixed, since the engines share the GPU and start together.
            "kv_cache_memory_bytes": 2 << 30,
            "gpu_memory_utilization": 0.05,
            **json.loads(engine),
        }
        for imported in imports:
            imported.result()
        loading = stock.start(_load, "", options)
        checkpoint = Checkpoint.open(folder)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        placement = even_placement(checkpoint.spec, shards=1)
        pool = stack.enter_context(ProcessPool(checkpoint, placement, device))
        held = pooled.run(_load, pool.address, options), loading.result()
        _report(pool_weights_gib=held[0] / 2**30, stock_weights_gib=held[1] / 2**30, layers=layers)

        sharing = turn_us(helper, device, 0.3)
        cases = [(size, _SHORT_PROMPT, steps) for size in sizes] + [(1, prefill, 0)]
        for count, length, decoded in cases:
            prompts = torch.randint(vocabulary, (count, length)).tolist()
            theirs, ours = (each.run(_step_ms, prompts, decoded) for each in (stock, pooled))
            tokens = count if decoded else length
            size = 2 * tokens * experts.hidden
            bare = floors.socket_echo_us(helper.run(floors.serve_socket_echo, size), size, 0.2)
            bare += floors.copies_us(size, device, 0.2)
            added = (ours - theirs) * 1000 / layers
            _report(
                phase="decode" if decoded else "prefill",
                tokens=tokens,
                stock_ms=theirs,
                pool_ms=ours,
                added_us=added,
                sharing_us=sharing,
                corrected_us=added - sharing,
                target_us=2 * bare + ALLOWANCE_US,
            )


if __name__ == "__main__":
    typer.run(main)
