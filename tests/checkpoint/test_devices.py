import pytest
import torch

from moeserve.checkpoint.source import Checkpoint
from tests import synthetic

TARGETS = ["fp8-block", "fp8-channel", "fp8-tensor", "mxfp8"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("stored", "quant"),
    [(format, format) for format in synthetic.DECLARATIONS] + [("bf16", q) for q in TARGETS],
)
def test_a_gpu_loads_the_same_bytes_as_a_cpu(tmp_path, stored, quant):
    synthetic.write(tmp_path, stored, layers=1, hidden=160, intermediate=352)
    checkpoint = Checkpoint.open(tmp_path, quant=quant)
    cpu, gpu = (checkpoint.read(0, [1, 6], range(128, 352), device) for device in ("cpu", "cuda"))
    for here, there in ((cpu.gate, gpu.gate), (cpu.up, gpu.up), (cpu.down, gpu.down)):
        assert torch.equal(here.values.view(torch.uint8), there.values.view(torch.uint8).cpu())
        assert torch.equal(here.dequantize(), there.dequantize().cpu())
