"""Clients that call without a pause and check every reply against the reference."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from moeserve.checkpoint.source import Checkpoint
from moeserve.client import Client
from moeserve.errors import Error
from moeserve.kernels.reference import exact_experts, relative_error

# The error allowed in a reply and in each of its tokens, by whether activations are 8-bit. Their
# contract, 0.06, is for a batch, and a few tokens can pass it by chance. A lost expert costs 0.3.
_LIMITS = {False: (0.01, 0.025), True: (0.09, 0.15)}
_LAYERS, _EXPERTS, _TOP_K, _SIZE = 2, 24, 2, 256
_CASES_PER_LAYER = 64
_SKEW = 1.2  # Zipf's exponent


@dataclass(frozen=True)
class Case:
    layer: int
    inputs: tuple[Tensor, Tensor, Tensor]
    exact: Tensor
    limits: tuple[float, float]

    def accepts(self, answer: Tensor) -> bool:
        tokens = (answer.float() - self.exact).norm(dim=1) / self.exact.norm(dim=1)
        reply, token = self.limits
        return relative_error(answer, self.exact) <= reply and bool(tokens.max() <= token)


@dataclass
class Log:
    starts: list[float] = field(default_factory=list)  # time.monotonic(), which processes share
    seconds: list[float] = field(default_factory=list)
    wrong: int = 0
    failures: list[str] = field(default_factory=list)


def write_model(folder: Path) -> None:
    """Small FP8 experts with scales of their own, so that a mix-up shows in the result.

    They are weight-only: the noise of 8-bit activations would hide small faults in small replies.
    """
    generator, tensors = torch.Generator().manual_seed(0), {}
    for layer, expert, name in product(range(_LAYERS), range(_EXPERTS), ("gate", "up", "down")):
        module = f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj"
        values = torch.randn(_SIZE, _SIZE, generator=generator)
        scales = (torch.rand(_SIZE, 1, generator=generator) + 0.5) / _SIZE**0.5
        tensors[f"{module}.weight"] = values.to(torch.float8_e4m3fn)
        tensors[f"{module}.weight_scale"] = scales
    scheme = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": "channel"}
    config = {
        "model_type": "qwen3_moe",
        "hidden_act": "silu",
        "hidden_size": _SIZE,
        "moe_intermediate_size": _SIZE,
        "num_experts": _EXPERTS,
        "num_experts_per_tok": _TOP_K,
        "num_hidden_layers": _LAYERS,
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "config_groups": {"experts": {"targets": ["Linear"], "weights": scheme}},
        },
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def make_cases(folder: Path, seed: int, hottest: int = 0) -> list[Case]:
    """Batches of 2 to 8 tokens with Zipf routing, for one layer after another."""
    checkpoint = Checkpoint.open(folder)
    spec, generator = checkpoint.spec, torch.Generator().manual_seed(seed)
    popularity = (torch.arange(1, spec.experts + 1) ** -_SKEW).roll(hottest)
    sizes = [2 + number % 7 for number in range(_CASES_PER_LAYER)]
    tokens, by_layer = sum(sizes), []
    for layer in spec.layers:
        inputs = (
            torch.randn(tokens, spec.hidden, generator=generator).bfloat16(),
            torch.multinomial(popularity.expand(tokens, -1), spec.top_k, generator=generator),
            torch.rand(tokens, spec.top_k, generator=generator) / 4 + 0.4,
        )
        exact = exact_experts(spec, checkpoint.read(layer, range(spec.experts)), *inputs)
        limits = _LIMITS[spec.layers[layer].fp8_activations]
        batches = zip(*(tensor.split(sizes) for tensor in (*inputs, exact)), strict=True)
        by_layer.append([Case(layer, (x, ids, w), y, limits) for x, ids, w, y in batches])
    return [case for turn in zip(*by_layer, strict=True) for case in turn]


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
