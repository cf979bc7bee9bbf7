"""vLLM on a GPU, with and without the pool. It needs vLLM in this environment."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from moeserve.checkpoint.source import Checkpoint
from tests import miniatures
from tests.frontends.engines import Engine, EngineError
from tests.frontends.logits import SAME, typical_error
from tests.pools import pool

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

MODES = {
    "eager": {"enforce_eager": True},
    "graphs": {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}},
    "defaults": {},  # torch.compile, with full graphs for decoding and piecewise ones for prefill
}
PROMPTS, TOKENS = 7, 12  # graphs pad seven rows to eight


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """All the engines start side by side. The model has a shared expert and a scaling factor."""
    pytest.importorskip("vllm")
    logs = tmp_path_factory.mktemp("logs")
    with ThreadPoolExecutor() as threads, ExitStack() as stack:
        engines = {
            mode: stack.enter_context(Engine(logs / mode, mode in MODES and "later", gpu=True))
            for mode in ["stock", *MODES]
        }
        folder = miniatures.write(logs / "model", "glm4_moe", routed_scaling_factor=2.5)

        def run(mode, environment):
            engines[mode].load(folder, environment, **MODES.get(mode, MODES["graphs"]))
            return engines[mode].generate(PROMPTS, TOKENS)

        answers = {"stock": threads.submit(run, "stock", {})}
        service = stack.enter_context(pool(Checkpoint.open(folder, quant="bf16"), shards=1))
        environment = {"MOESERVE_ADDRESS": service.address, "MOESERVE_TIMEOUT": "5"}
        answers |= {mode: threads.submit(run, mode, environment) for mode in MODES}
        yield service, engines, answers


@pytest.mark.parametrize("mode", MODES)
def test_log_probabilities_agree_with_stock_vllm(runs, mode):
    pairs = []
    for ours, theirs in zip(runs[2][mode].result(), runs[2]["stock"].result(), strict=True):
        # Once the two choose different tokens, their later steps have different inputs.
        steps = [step for step in range(TOKENS) if ours[0][:step] == theirs[0][:step]]
        pairs += [(ours[1][step], theirs[1][step]) for step in steps]
    error = typical_error(*torch.tensor(pairs).unbind(1))
    print(f"{mode}: error {error:.4f} over {len(pairs)} steps")
    assert len(pairs) > 3 * PROMPTS
    assert error < SAME


def test_a_lasting_outage_ends_in_an_error_that_names_the_shard(runs):
    service, engines, answers = runs
    for answer in answers.values():
        answer.exception()
    service.shards[0].stop(0)
    with pytest.raises((EngineError, EOFError)):
        engines["graphs"].generate()
    assert "shard 0" in engines["graphs"].log.read_text()
