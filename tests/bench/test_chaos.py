import json
import subprocess
import sys

import pytest
import torch

from moeserve.bench.chaos import summarize
from moeserve.bench.chaos_faults import FAULTS
from moeserve.bench.chaos_traffic import Log, make_cases, write_model
from moeserve.checkpoint.source import Checkpoint
from moeserve.kernels.reference import exact_experts


def test_the_check_of_a_reply_catches_one_missing_expert_of_one_token(tmp_path):
    write_model(tmp_path)
    checkpoint = Checkpoint.open(tmp_path)
    weights = {n: checkpoint.read(n, range(checkpoint.spec.experts)) for n in (0, 1)}
    for case in make_cases(tmp_path, seed=0)[:14]:
        hidden, ids, topk_weights = case.inputs
        one = torch.full_like(ids, -1)
        one[-1, 0] = ids[-1, 0]
        lost = exact_experts(checkpoint.spec, weights[case.layer], hidden, one, topk_weights)
        assert case.accepts(case.exact.bfloat16())
        assert not case.accepts(case.exact - lost)
        assert not case.accepts(case.exact * float("nan"))


def test_a_call_counts_against_every_fault_that_it_overlaps():
    logs = [Log([0, 9.5], [0.001, 0.75]), Log([20], [0.003], wrong=1, failures=["Unavailable: x"])]
    result = summarize(logs, [("kill shard", 10, 12)])
    assert result["slowest_ms"] == {"kill shard": [750]}
    assert (result["requests"], result["wrong"], result["failed"]) == (3, 1, 1)
    assert result["quiet_ms"]["max"] == 3


@pytest.mark.slow
def test_a_short_chaos_run_has_no_wrong_reply_and_no_failed_call():
    options = "--requests=2000", f"--faults={len(FAULTS)}", "--clients=4", "--rate=100", "--json"
    command = [sys.executable, "-m", "moeserve", "bench", "chaos", *options]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    assert (result["wrong"], result["failures"]) == (0, [])
    assert result["requests"] >= 2000
    assert len(result["slowest_ms"]) == len(FAULTS)
