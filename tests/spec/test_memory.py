import pytest
import torch

from moeserve.bench.shapes import SHAPES
from moeserve.checkpoint.source import Checkpoint
from moeserve.kernels.experts import Scratch
from moeserve.shard.store import open_store
from moeserve.spec import memory
from moeserve.spec.scheme import Format, Scheme
from tests import synthetic


@pytest.mark.parametrize("shape", SHAPES)
def test_the_scratch_estimate_just_covers_what_a_gpu_allocates(shape):
    spec = SHAPES[shape].spec(Scheme(Format.FP8_BLOCK))
    real = Scratch(spec, spec.intermediate, memory.MAX_PASS_TOKENS, torch.device("meta")).nbytes
    assert real <= memory.scratch_bytes(spec, spec.intermediate) <= 1.05 * real


def test_the_cpu_estimate_is_what_a_cpu_store_keeps(tmp_path):
    synthetic.write(tmp_path, "mxfp4", hidden=160, intermediate=352, bf16_layers=[1])
    checkpoint = Checkpoint.open(tmp_path)
    spec = checkpoint.spec
    store = open_store(spec, spec.intermediate, memory.even_slots(spec, 1, 1), torch.device("cpu"))
    for layer in spec.layers:
        store.put(layer, range(spec.experts), checkpoint.read(layer, range(spec.experts)))
    assert store.weight_bytes == memory.served_bytes(spec, "cpu")
