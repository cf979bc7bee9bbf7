import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
settings.load_profile("seeded")

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def test_data():
    """Real model configs and KubeRay's CRDs, which belong to other projects."""
    if "MOESERVE_TEST_DATA" not in os.environ:
        pytest.skip("MOESERVE_TEST_DATA is not set")
    return Path(os.environ["MOESERVE_TEST_DATA"])
