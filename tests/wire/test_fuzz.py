import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("target", ["shard", "link", "request"])
def test_a_seeded_fuzzing_run_breaks_no_parser(target, tmp_path):
    command = [sys.executable, "-m", "tests.wire.fuzz", target, "-seed=1", "-runs=10000"]
    # libFuzzer limits peak memory, and a direct child would inherit this process's peak.
    command = ["sh", "-c", '"$@" || exit', "sh", *command]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0 and "Done 10000 runs" in run.stderr, run.stdout + run.stderr[-3000:]
