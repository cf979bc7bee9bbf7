"""A trained model on a CPU through a real service, beside plain transformers in bf16."""

import statistics
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from time import perf_counter
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM

import moeserve
from moeserve.checkpoint.source import Checkpoint
from moeserve.frontends.transformers import load_model
from moeserve.frontends.transformers.text import load_tokenizer

_PROMPT, _STEPS = 32, 16  # tokens before decoding, and decoded


def _prefill_ms(model: Any, ids: Tensor) -> float:
    start = perf_counter()
    model(input_ids=ids, logits_to_keep=1)
    return (perf_counter() - start) * 1000


def _decode_ms(model: Any, ids: Tensor) -> float:
    """Both models are made to generate the same tokens, so they touch the same experts."""
    times = []

    def next_token(_: int, so_far: Tensor) -> list[int]:
        times.append(perf_counter())
        return [int(ids[0, len(so_far)])]

    prompt = ids[:, :_PROMPT]
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=_STEPS,
        do_sample=False,
        prefix_allowed_tokens_fn=next_token,
    )
    return (times[-1] - times[0]) * 1000 / (len(times) - 1)


def time_model(model: str, prefill: int, rounds: int) -> Iterator[dict[str, Any]]:
    transformers.logging.disable_progress_bar()
    needed = max(prefill, _PROMPT + _STEPS)
    text = "\n".join(topics.values())[: 16 * needed]
    ids = load_tokenizer(Checkpoint.open(model))(text, return_tensors="pt").input_ids
    phases: dict[str, tuple[Callable[[Any, Tensor], float], Tensor]] = {
        "decode": (_decode_ms, ids[:, : _PROMPT + _STEPS]),
        "prefill": (_prefill_ms, ids[:, :prefill]),
    }
    plain = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    with moeserve.serve(model, device="cpu", port=0) as service:
        pooled = load_model(model, service.address, route="direct")
        for phase, (measure, given) in phases.items():
            with torch.inference_mode():
                # Taking turns spreads the machine's noise over both. The first round warms up.
                times = [(measure(plain, given), measure(pooled, given)) for _ in range(rounds + 1)]
            theirs, ours = map(statistics.median, zip(*times[1:], strict=True))
            yield {"case": phase, "plain_ms": theirs, "pool_ms": ours, "ratio": ours / theirs}
