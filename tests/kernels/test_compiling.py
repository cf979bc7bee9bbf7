import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NEWEST = ROOT / ".tools" / "triton-newest"


def compiled_kernels(capability, site, tmp_path):
    """Compiles in a process of its own, since this one's kernels are interpreted."""
    env = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    if site:
        assert site.is_dir(), "run `make test-slow`, which installs the newest Triton"
        env["PYTHONPATH"] = str(site)
    thorough = ["all"] if capability == 90 else []
    command = [sys.executable, "-m", "tests.kernels.compile_all", str(capability), *thorough]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return set(done.stdout.splitlines())


@pytest.mark.slow
@pytest.mark.parametrize("site", [None, NEWEST], ids=["installed", "newest"])
@pytest.mark.parametrize(
    ("capability", "gemm"),
    [
        (80, "_gemm_kernel mma"),
        (89, "_gemm_kernel mma"),
        (90, "_hopper_kernel wgmma"),
        (100, "_gemm_kernel mma tcgen05"),
        (120, "_gemm_kernel mma"),
    ],
)
def test_kernels_compile_onto_tensor_cores_within_shared_memory(capability, gemm, site, tmp_path):
    kernels = compiled_kernels(capability, site, tmp_path)
    assert gemm in kernels
    assert {"_gate_up_kernel", "_down_kernel", "_sort_kernel", "_combine_kernel"} <= kernels
