"""A trained model on a CPU through a real service, beside plain transformers in bf16.

`python -m moeserve.bench.frontends.transformers_steps` prints a JSON line for each phase.
"""

import json
import statistics
from collections.abc import Callable
from pydoc_data.topics import topics
from time import perf_counter
from typing import Any

import torch
import typer
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import moeserve
from moeserve.frontends.transformers import load_model


def _prefill_ms(model: Any, ids: Tensor) -> float:
    start = perf_counter()
    model(input_ids=ids, logits_to_keep=1)
    return (perf_counter() - start) * 1000


def _decode_ms(model: Any, ids: Tensor) -> float:
    """Both models are fed the same tokens, so they touch the same experts."""
    prompt, following = ids[:, :32], ids[0, 32:48]
    cache = model(input_ids=prompt, logits_to_keep=1).past_key_values
    start = perf_counter()
    for token in following:
        model(input_ids=token.view(1, 1), past_key_values=cache)
    return (perf_counter() - start) * 1000 / len(following)


PHASES: dict[str, Callable[[Any, Tensor], float]] = {"decode": _decode_ms, "prefill": _prefill_ms}


def main(
    model: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    quant: str = "auto",
    shards: int = 1,
    prefill: int = 512,
    rounds: int = 5,
) -> None:
    text = "\n".join(topics.values())[: 16 * max(prefill, 48)]
    ids = AutoTokenizer.from_pretrained(model)(text, return_tensors="pt").input_ids
    ids = ids[:, : max(prefill, 48)]
    plain = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    with moeserve.serve(model, quant=quant, shards=shards, device="cpu", port=0) as service:
        pooled = load_model(model, service.address, route="direct")
        for phase, measure in PHASES.items():
            with torch.inference_mode():
                # Taking turns spreads the machine's noise over both. The first round warms up.
                times = [(measure(plain, ids), measure(pooled, ids)) for _ in range(rounds + 1)]
            theirs, ours = map(statistics.median, zip(*times[1:], strict=True))
            figures = {"plain_ms": theirs, "pool_ms": ours, "ratio": ours / theirs}
            rounded = {name: round(value, 2) for name, value in figures.items()}
            print(json.dumps({"phase": phase, **rounded}), flush=True)


if __name__ == "__main__":
    typer.run(main)
