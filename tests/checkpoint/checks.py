"""What the loader's tests assert again and again."""

import torch

from moeserve.checkpoint.source import Checkpoint
from moeserve.client import Client
from moeserve.kernels.reference import relative_error
from moeserve.spec.placement import split_rows
from tests.pools import pool


def whole(checkpoint, layer, tp=1):
    """Gate, up and down in fp32, put together from `tp` slices."""
    spec = checkpoint.spec
    slices = split_rows(spec.intermediate, tp)
    parts = [checkpoint.read(layer, range(spec.experts), rows) for rows in slices]
    return [
        torch.cat([getattr(part, name).dequantize() for part in parts], axis)
        for name, axis in (("gate", 1), ("up", 1), ("down", 2))
    ]


def assert_reads_exactly(model, tp=2):
    """A saved `Synthetic` gives back its true weights, bit for bit."""
    checkpoint = Checkpoint.open(model.folder).as_stored()
    assert list(checkpoint.spec.layers) == list(model.weights)
    for layer, weights in model.weights.items():
        for read, true in zip(whole(checkpoint, layer, tp), weights, strict=True):
            assert torch.equal(read, true)


def served(checkpoint, batch, shards=2, tp=2):
    """Each layer's output, through a client, a router and shards."""
    with pool(checkpoint, shards=shards, tp=tp) as service, Client(service.address) as client:
        return {layer: client.forward(layer, *batch) for layer in checkpoint.spec.layers}


def assert_serves_accurately(model):
    checkpoint, batch = Checkpoint.open(model.folder).as_stored(), model.batch(tokens=64)
    for layer, y in served(checkpoint, batch).items():
        bound = 0.06 if checkpoint.spec.layers[layer].fp8_activations else 0.01
        assert relative_error(y, model.reference(layer, *batch)) <= bound
