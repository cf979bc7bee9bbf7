"""vLLM on a GPU, with and without the pool. It needs vLLM in this environment."""

from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from inspect import signature

import pytest
import torch
from torch.fx.passes.split_module import split_module

from moeserve.checkpoint.source import Checkpoint
from tests import miniatures
from tests.frontends.engines import Engine, EngineError
from tests.frontends.logits import SAME, typical_error
from tests.pools import pool

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

MODES = {
    "graphs": {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}},
    "eager": {"enforce_eager": True},
    "defaults": {},  # full graphs for decoding, and piecewise ones for prefill
}
# Stock vLLM runs in a family's first mode.
FAMILIES = {
    "qwen3_moe": [*MODES],
    "deepseek_v3": [*MODES],  # a shared expert and a scaling factor
    "qwen3_next": ["defaults"],
    "qwen3_5_moe_text": ["defaults"],
}
UNCOMPILED = ["qwen3_5_moe_text"]  # vLLM cuts its graphs into pieces without torch.compile
PROMPTS, TOKENS = 7, 12  # graphs pad seven rows to eight


def obstacle(family, mode):
    """Why vLLM itself cannot run this here."""
    compiled = mode == "defaults" and family not in UNCOMPILED
    if compiled and "tuple_return" not in signature(split_module).parameters:
        return f"vLLM's torch.compile needs a newer torch than {torch.__version__}"
    return None


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Pools by family; engines and their answers by family and mode. All start side by side."""
    pytest.importorskip("vllm")
    logs = tmp_path_factory.mktemp("logs")
    with ThreadPoolExecutor(16) as threads, ExitStack() as stack:
        pools, engines, answers = {}, {}, {}
        for family, modes in FAMILIES.items():
            if obstacle(family, modes[0]):
                continue
            folder = miniatures.write(logs / family, family)
            pools[family] = stack.enter_context(pool(Checkpoint.open(folder, quant="bf16"), 1))
            for mode in ["stock", *(mode for mode in modes if not obstacle(family, mode))]:
                address = None if mode == "stock" else pools[family].address
                options = MODES[mode if address else modes[0]]
                engine = Engine(logs / f"{family}-{mode}", address, gpu=True, MOESERVE_TIMEOUT="8")
                engines[family, mode] = stack.enter_context(engine)
                answers[family, mode] = threads.submit(run, engine, folder, options)
        yield pools, engines, answers


def run(engine, folder, options):
    engine.load(folder, **options)
    return engine.generate(PROMPTS, TOKENS)


@pytest.mark.parametrize(
    ("family", "mode"), [(family, mode) for family, modes in FAMILIES.items() for mode in modes]
)
def test_log_probabilities_agree_with_stock_vllm(runs, family, mode):
    if reason := obstacle(family, mode):
        pytest.skip(reason)
    pairs, answers = [], (runs[2][family, each].result() for each in (mode, "stock"))
    for ours, theirs in zip(*answers, strict=True):
        # Once the two choose different tokens, their later steps have different inputs.
        steps = [step for step in range(TOKENS) if ours[0][:step] == theirs[0][:step]]
        pairs += [(ours[1][step], theirs[1][step]) for step in steps]
    error = typical_error(*torch.tensor(pairs).unbind(1))
    print(f"{family} {mode}: error {error:.4f} over {len(pairs)} steps")
    assert len(pairs) > 3 * PROMPTS
    assert error < SAME


def test_a_lasting_outage_ends_in_an_error_that_names_the_shard(runs):
    pools, engines, answers = runs
    wait(answers.values())
    pools["qwen3_moe"].shards[0].stop(0)
    engine = engines["qwen3_moe", "graphs"]
    with pytest.raises((EngineError, EOFError)):
        engine.generate()
    assert "shard 0" in engine.log.read_text()
