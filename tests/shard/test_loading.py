import threading
from types import SimpleNamespace

import pytest
import torch

from moeserve import CheckpointError
from moeserve.bench.shapes import Shape
from moeserve.shard.loading import fill
from moeserve.spec.scheme import Format, Scheme

SPEC = Shape(64, 2, 128, 128).spec(Scheme(Format.FP8_BLOCK), layers=12)
ALL = dict.fromkeys(SPEC.layers, range(64))


def run(read, put, experts=ALL, device="cpu", **options):
    store, source = SimpleNamespace(put=put), SimpleNamespace(spec=SPEC, read=read)
    fill(store, source, experts, range(128), torch.device(device), **options)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_expert_is_stored_once_with_its_own_weights(device):
    experts, stored, steps = ALL | {3: (), 4: (9, 2, 5)}, [], []

    def put(layer, ids, weights):
        assert weights == (layer, ids)
        stored.extend((layer, expert) for expert in ids)

    run(lambda *asked: asked[:2], put, experts, device, progress=lambda *step: steps.append(step))
    assert sorted(stored) == sorted((layer, e) for layer, ids in experts.items() for e in ids)
    assert steps == [("load", done, 12) for done in range(1, 13)]


def test_a_failed_read_is_raised_and_leaves_no_reader_running():
    def read(layer, ids, rows, device):
        if layer == 1:
            raise CheckpointError("the disk has gone")

    with pytest.raises(CheckpointError, match="the disk has gone"):
        run(read, lambda *_: None)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("read_")]
