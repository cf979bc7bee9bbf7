"""Clients that call without a pause and check every reply against the reference."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from moeserve.checkpoint.source import Checkpoint
from moeserve.client import Client
from moeserve.errors import Error
from moeserve.kernels.reference import exact_experts, relative_error

CONTRACT = 0.06
ROW_LIMIT = 0.15  # for one token, whose error varies more; a missing expert costs 0.3 or more
_LAYERS, _EXPERTS, _TOP_K, _SIZE = 2, 24, 2, 256
_CASES = 128
_SKEW = 1.2  # Zipf's exponent


@dataclass(frozen=True)
class Case:
    layer: int
    inputs: tuple[Tensor, Tensor, Tensor]
    exact: Tensor

    def accepts(self, answer: Tensor) -> bool:
        rows = (answer.float() - self.exact).norm(dim=1) / self.exact.norm(dim=1)
        return relative_error(answer, self.exact) <= CONTRACT and bool(rows.max() <= ROW_LIMIT)


@dataclass
class Log:
    starts: list[float] = field(default_factory=list)  # time.monotonic(), which processes share
    seconds: list[float] = field(default_factory=list)
    wrong: int = 0
    failures: list[str] = field(default_factory=list)


def write_model(folder: Path) -> None:
    """Small random experts, each with its own scale, so that a mix-up shows in the result."""
    generator = torch.Generator().manual_seed(0)
    tensors = {
        f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight": (
            torch.randn(_SIZE, _SIZE, generator=generator) * (1 + expert / 200) / _SIZE**0.5
        ).bfloat16()
        for layer in range(_LAYERS)
        for expert in range(_EXPERTS)
        for name in ("gate", "up", "down")
    }
    config = {
        "model_type": "qwen3_moe",
        "hidden_act": "silu",
        "hidden_size": _SIZE,
        "moe_intermediate_size": _SIZE,
        "num_experts": _EXPERTS,
        "num_experts_per_tok": _TOP_K,
        "num_hidden_layers": _LAYERS,
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def make_cases(folder: Path, seed: int, hottest: int = 0) -> list[Case]:
    """Batches of 2 to 8 tokens with Zipf routing."""
    checkpoint = Checkpoint.open(folder)
    spec, generator = checkpoint.spec, torch.Generator().manual_seed(seed)
    weights = {layer: checkpoint.read(layer, range(spec.experts)) for layer in spec.layers}
    popularity = (torch.arange(1, spec.experts + 1) ** -_SKEW).roll(hottest)
    cases = []
    for number, layer in zip(range(_CASES), cycle(spec.layers)):
        tokens = 2 + number % 7
        inputs = (
            torch.randn(tokens, spec.hidden, generator=generator).bfloat16(),
            torch.multinomial(popularity.expand(tokens, -1), spec.top_k, generator=generator),
            torch.rand(tokens, spec.top_k, generator=generator) / 4 + 0.4,
        )
        cases.append(Case(layer, inputs, exact_experts(spec, weights[layer], *inputs)))
    return cases


def call_until(
    done: Callable[[], bool],
    client: Client,
    cases: Callable[[], Sequence[Case]],
    gap: float,
    log: Log,
) -> None:
    """One call at a time, `gap` seconds from start to start unless they take longer."""
    while not done():
        choices = cases()
        case = choices[len(log.starts) % len(choices)]
        start = time.monotonic()
        try:
            answer = client.forward(case.layer, *case.inputs)
            seconds = time.monotonic() - start
            log.wrong += not case.accepts(answer)
        except Error as error:
            seconds = time.monotonic() - start
            log.failures.append(f"{type(error).__name__}: {error}")
        log.seconds.append(seconds)
        log.starts.append(start)
        time.sleep(max(0, start + gap - time.monotonic()))


def run_client(
    folder: Path, number: int, addresses: list[str], route: Any, gap: float, board: Any, out: Any
) -> None:
    """A process's work. `board` is shared: see `chaos.Board`."""
    torch.set_num_threads(1)
    phases = [make_cases(folder, number, hottest) for hottest in (0, _EXPERTS // 2)]
    log = Log()

    def done() -> bool:
        board.calls[number] = len(log.starts)
        return bool(board.stop.value)

    with Client(addresses, route=route) as client:
        call_until(done, client, lambda: phases[board.phase.value % len(phases)], gap, log)
    out.send(log)
