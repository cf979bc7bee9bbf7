import platform
import subprocess
import sys

import pytest

_FAULTS = """
import resource, torch
from moeserve.shard import heap

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    [torch.ones(1 << 18) for _ in range(20)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

heap.reuse_freed()
*_, reused = (faults() for _ in range(3))
heap.release_freed()
print(reused, faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's malloc")
def test_freed_memory_is_reused_until_it_is_released():
    reused, released = map(int, subprocess.check_output([sys.executable, "-c", _FAULTS]).split())
    assert reused < released / 4
