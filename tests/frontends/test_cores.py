import psutil
import torch

from moeserve.bench.shapes import SHAPES
from moeserve.frontends.transformers.cores import yielding_cores
from moeserve.spec.scheme import UNQUANTIZED
from tests.services import wait_for

SPEC = SHAPES["granite-1b"].spec(UNQUANTIZED)


def test_a_frontends_idle_threads_end_with_a_heavy_call_and_return_after_it():
    def threads(*_):
        return psutil.Process().num_threads()

    before = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        for _ in range(2):
            hidden = torch.ones(1024, 1024) * 2
            working = threads()
            assert yielding_cores(threads, SPEC, shards=1)(0, hidden[:1], None, None) > working - 3
            yielding_cores(threads, SPEC, shards=1)(0, hidden, None, None)
            wait_for(lambda: threads() <= working - 3, 10)  # noqa: B023
            assert hidden.sum() == 2 << 20
    finally:
        torch.set_num_threads(before)
