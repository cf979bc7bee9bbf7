"""Decoding and prefill with the pool and without, on one GPU and the same random checkpoint."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from moeserve.bench.service import floors
from moeserve.bench.service.pool import ProcessPool, even_placement
from moeserve.bench.service.worker import Worker
from moeserve.bench.shapes import Shape
from moeserve.bench.vllm import engine
from moeserve.bench.vllm.checkpoint import write_model
from moeserve.bench.vllm.sharing import turn_us
from moeserve.checkpoint.source import Checkpoint
from moeserve.spec.scheme import Format

ALLOWANCE_US = 30  # per layer, beyond twice a bare exchange and copy
_SHORT_PROMPT = 8


@dataclass(frozen=True)
class Plan:
    shape: Shape
    layers: int
    format: Format
    vocabulary: int
    batches: list[int]  # that decode
    steps: int  # that each of them takes
    prefill: int
    options: dict[str, Any]  # for both engines


def _options(plan: Plan, folder: Path) -> dict[str, Any]:
    longest = max(plan.prefill, _SHORT_PROMPT + plan.steps) + 128
    return {
        "model": str(folder),
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_num_seqs": max(plan.batches),
        "max_model_len": longest,
        "max_num_batched_tokens": max(longest, *plan.batches),
        # Fixed, since the engines share the GPU and start together.
        "kv_cache_memory_bytes": 2 << 30,
        "gpu_memory_utilization": 0.05,
        **plan.options,
    }


def run(plan: Plan) -> Iterator[dict[str, Any]]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="moeserve-")))
        stock, pooled, helper = (stack.enter_context(Worker()) for _ in range(3))
        imports = [stock.start(engine.prepare, ""), pooled.start(engine.prepare, "pending")]
        write_model(folder, plan.shape, plan.layers, plan.format, plan.vocabulary)
        for imported in imports:
            imported.result()
        loading = stock.start(engine.load, "", options := _options(plan, folder))
        checkpoint = Checkpoint.open(folder)
        placement = even_placement(checkpoint.spec, shards=1)
        pool = stack.enter_context(ProcessPool(checkpoint, placement, device))
        held = pooled.run(engine.load, pool.address, options), loading.result()
        yield {"case": "weights", "pool_gib": held[0] / 2**30, "stock_gib": held[1] / 2**30}

        sharing = turn_us(helper, device, 0.3) if device == "cuda" else 0.0
        cases = [(size, _SHORT_PROMPT, plan.steps) for size in plan.batches]
        for count, length, decoded in [*cases, (1, plan.prefill, 0)]:
            prompts = torch.randint(plan.vocabulary, (count, length)).tolist()
            theirs, ours = (each.run(engine.step_ms, prompts, decoded) for each in (stock, pooled))
            tokens = count if decoded else length
            size = 2 * tokens * plan.shape.hidden
            bare = floors.socket_echo_us(helper.run(floors.serve_socket_echo, size), size, 0.2)
            bare += floors.copies_us(size, device, 0.2)
            added = (ours - theirs) * 1000 / plan.layers
            yield {
                "case": "decode" if decoded else "prefill",
                "tokens": tokens,
                "stock_ms": theirs,
                "pool_ms": ours,
                "added_us": added,
                "sharing_us": sharing,
                "corrected_us": added - sharing,
                "target_us": 2 * bare + ALLOWANCE_US,
            }
