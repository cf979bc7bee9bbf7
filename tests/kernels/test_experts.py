from dataclasses import replace

import pytest
import torch

from moeserve.bench.shapes import Shape, random_batch, random_weights
from moeserve.errors import InvalidRequest
from moeserve.kernels.reference import exact_experts, relative_error
from moeserve.kernels.weights import ExpertWeights
from moeserve.shard.cpu_store import CpuStore
from moeserve.shard.gpu_store import GpuStore
from moeserve.spec.model import Activation
from moeserve.spec.scheme import Format, Layout, Scheme

SMALL = Shape(8, 2, 256, 256)
BLOCK, MX, ROW = Scheme(Format.FP8_BLOCK), Scheme(Format.MXFP8), Scheme(Format.FP8_CHANNEL)
SCHEMES = {
    "block": BLOCK,
    "mx": MX,
    "row": ROW,
    "block-a16": replace(BLOCK, fp8_activations=False),
    "mx-a16": replace(MX, fp8_activations=False),
    "bf16": Scheme(Format.BF16, fp8_activations=False),
}


def select(weights, experts):
    return ExpertWeights(
        *(part if part is None else part[experts] for part in vars(weights).values())
    )


class Layer:
    def __init__(self, spec, device, weights=None, chunk=256):
        layout = spec.layers[0].layout
        self.spec, self.device = spec, device
        self.weights = weights or random_weights(spec, layout, device)
        self.store = GpuStore(spec, spec.intermediate, {layout: spec.experts}, device, chunk)
        self.store.put(0, range(spec.experts), self.weights)
        self.bound = 0.06 if spec.layers[0].fp8_activations else 0.01

    def batch(self, tokens, skew=0.0):
        return random_batch(self.spec, tokens, self.device, skew)

    def __call__(self, hidden, ids, weights, layer=0):
        out = torch.full_like(hidden, torch.nan)
        number = torch.tensor([layer], dtype=torch.int32, device=self.device)
        self.store.program(layer)(number, hidden, ids, weights, out)
        return out

    def error(self, *batch):
        return relative_error(self(*batch), exact_experts(self.spec, self.weights, *batch))

    def poison(self):
        for name, tensor in vars(self.store._scratch).items():
            if name not in ("tokens", "counters"):
                tensor.view(torch.uint8).fill_(0xFF)


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_every_scheme_meets_the_accuracy_contract(device, scheme):
    layer = Layer(SMALL.spec(scheme), device)
    for tokens in (1, 16):
        assert layer.error(*layer.batch(tokens)) < layer.bound


@pytest.mark.parametrize("scheme", [BLOCK, MX], ids=["block", "mx"])
def test_ragged_sizes_with_biases_and_a_clamped_activation(device, scheme):
    spec = replace(
        Shape(5, 3, 352, 160).spec(scheme), bias=True, activation=Activation(7, 1.702, 1)
    )
    layer = Layer(spec, device)
    for tokens in (1, 19):
        layer.poison()
        hidden, ids, weights = layer.batch(tokens)
        assert layer.error(hidden * 10, ids, weights) < layer.bound


def test_the_routing_weight_can_multiply_the_input(device):
    layer = Layer(replace(SMALL.spec(ROW), weight_on_input=True), device)
    for tokens in (1, 16):
        assert layer.error(*layer.batch(tokens)) < layer.bound


@pytest.mark.parametrize("scheme", [BLOCK, MX], ids=["block", "mx"])
def test_results_agree_across_batches_and_with_the_cpu(device, scheme):
    assert_agreement(SMALL.spec(scheme), device)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [BLOCK, MX], ids=["block", "mx"])
def test_results_agree_where_sums_are_longest(scheme):
    assert_agreement(Shape(2, 1, 7168, 2304).spec(scheme), torch.device("cuda"))


def assert_agreement(spec, device):
    weights = random_weights(spec, spec.layers[0].layout)
    layer, cpu = Layer(spec, device, weights), CpuStore(spec)
    cpu.put(0, range(spec.experts), weights)
    batch = random_batch(spec, 40)
    expected = torch.empty_like(batch[0])
    cpu.program(0)(torch.tensor([0]), *batch, expected)
    together = layer(*(part.to(device) for part in batch))
    alone = torch.cat([layer(*(part[i : i + 1].to(device) for part in batch)) for i in range(4)])
    assert relative_error(together, expected) < 0.025
    assert relative_error(alone, together[:4]) < 0.025


def test_padding_never_reaches_a_row_and_a_bad_token_stays_alone(device):
    layer = Layer(Shape(4, 1, 256, 256).spec(BLOCK), device)
    hidden, _, weights = layer.batch(65)
    ids = torch.tensor([[1]] + [[2]] * 31 + [[3]] * 33, dtype=torch.int32, device=device)
    layer.poison()
    clean = layer(hidden, ids, weights)
    assert (
        relative_error(clean, exact_experts(layer.spec, layer.weights, hidden, ids, weights)) < 0.06
    )
    hidden[5, 7], hidden[40, 200] = torch.nan, torch.inf
    spoiled = layer(hidden, ids, weights)
    assert spoiled[[5, 40]].isnan().all()
    assert layer(hidden[5:6], ids[5:6], weights[5:6]).isnan().all()
    spoiled[[5, 40]] = clean[[5, 40]]
    assert torch.equal(spoiled, clean)


@pytest.mark.parametrize("scheme", [BLOCK, MX], ids=["block", "mx"])
def test_zeros_and_extreme_magnitudes(device, scheme):
    layer = Layer(SMALL.spec(scheme), device)
    hidden, ids, weights = layer.batch(8)
    hidden[0], hidden[1, :128] = 0, 0
    hidden[2] *= 1e-12
    hidden[3] *= 1e12
    y, expected = (
        layer(hidden, ids, weights),
        exact_experts(layer.spec, layer.weights, hidden, ids, weights),
    )
    assert not y[0].any()
    assert not layer(hidden[:1], ids[:1], weights[:1]).any()
    assert max(relative_error(y[i], expected[i]) for i in range(1, 8)) < 0.08  # one token's spread


def test_block_scales_may_be_zero_negative_or_far_apart(device):
    spec = Shape(2, 2, 512, 512).spec(BLOCK)
    weights = random_weights(spec, Layout.BLOCK, device)
    for matrix in (weights.gate, weights.down):
        matrix.scales[0, 0, 1], matrix.scales[1, 1, 0], matrix.scales[1, 2, 3] = 0, 1e-36, 0
        matrix.scales[:, 3, 2] *= -1
    layer = Layer(spec, device, weights)
    assert layer.error(*layer.batch(16)) < layer.bound


def test_a_few_huge_channels_stay_within_their_bound(device):
    layer = Layer(SMALL.spec(MX), device)
    hidden, ids, weights = layer.batch(32)
    hidden[:, [3, 77, 200]] *= 10_000
    assert layer.error(hidden, ids, weights) < 0.07


def test_missing_repeated_and_unheld_experts(device):
    layer = Layer(SMALL.spec(BLOCK), device)
    layer.store.drop(0, [7])
    hidden, _, weights = layer.batch(5)
    ids = torch.tensor(
        [[3, -1], [-1, -1], [4, 4], [7, 0], [7, 7]], dtype=torch.int32, device=device
    )
    expected = exact_experts(layer.spec, layer.weights, hidden, ids.where(ids != 7, -1), weights)
    weights[ids == -1] = torch.nan
    layer.poison()
    together = layer(hidden, ids, weights)
    alone = torch.cat([layer(hidden[[i]], ids[[i]], weights[[i]]) for i in range(5)])
    for y in (together, alone):
        assert relative_error(y, expected) < layer.bound
        assert not y[[1, 4]].any()
    assert not layer(hidden, torch.full_like(ids, -1), weights).any()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [Shape(32, 8, 256, 384), Shape(32, 16, 7168, 1152)], ids=str)
def test_a_shard_with_few_experts_serves_none_to_all_of_a_token_s(shape):
    device, top_k = torch.device("cuda"), shape.top_k
    spec = replace(shape.spec(SCHEMES["block-a16"], layers=16), bias=True)
    layer = Layer(spec, device)
    layer.store.drop(0, range(16, 32))
    hidden, _, weights = layer.batch(4)
    rows = [[*range(held), *range(16, 16 + top_k - held)] for held in (0, 1, 3, top_k)]
    ids = torch.tensor(rows, dtype=torch.int32, device=device)[:, torch.randperm(top_k)]
    expected = exact_experts(spec, layer.weights, hidden, ids.where(ids < 16, -1), weights)
    for size in (1, 2, 4):
        layer.poison()
        parts = zip(hidden.split(size), ids.split(size), weights.split(size), strict=True)
        y = torch.cat([layer(*part) for part in parts])
        assert not y[0].any()
        assert max(relative_error(y[i], expected[i]) for i in (1, 2, 3)) < layer.bound


def test_a_batch_beyond_the_scratch_memory_runs_in_chunks(device):
    layer = Layer(Shape(4, 2, 128, 128).spec(ROW), device, chunk=16)
    assert layer.error(*layer.batch(33, skew=2)) < layer.bound


def test_freed_slots_take_another_layer(device):
    spec = SMALL.spec(MX, layers=2)
    layer, other = Layer(spec, device), random_weights(spec, Layout.MX, device)
    with pytest.raises(InvalidRequest, match="needs 2 more slots and 0 are free"):
        layer.store.put(1, [5, 6], select(other, slice(5, 7)))
    layer.store.drop(0, [0, 3])
    layer.store.put(1, [5, 6], select(other, slice(5, 7)))
    hidden, ids, weights = layer.batch(6)
    ids[:, 0], ids[:, 1] = 5, 6
    assert layer.store.program(0) is layer.store.program(1)
    assert layer.error(hidden, ids, weights) < layer.bound
    expected = exact_experts(spec, other, hidden, ids, weights)
    assert relative_error(layer(hidden, ids, weights, layer=1), expected) < layer.bound


def test_mx_groups_too_small_to_shift_keep_their_scales(device):
    spec = SMALL.spec(SCHEMES["mx-a16"])
    weights = random_weights(spec, Layout.MX, device)
    for matrix in (weights.gate, weights.up):
        matrix.scales[2:5, :, 1] -= 20
    layer = Layer(spec, device, weights)
    for tokens in (1, 16):
        hidden, ids, routing = layer.batch(tokens)
        ids[:, 0], ids[:, 1] = 2, 4
        hidden[:, 32:64] *= 2**20
        assert layer.error(hidden, ids, routing) < layer.bound
        assert layer.error(*layer.batch(tokens)) < layer.bound


@pytest.mark.parametrize("powers_of_two", [True, False])
def test_block_scales_declared_ue8m0_are_never_rounded(device, powers_of_two):
    spec = SMALL.spec(replace(BLOCK, ue8m0=True))
    weights = random_weights(spec, Layout.BLOCK, device)
    for matrix in (weights.gate, weights.up, weights.down):
        rounded = matrix.scales if powers_of_two else matrix.scales[:4]
        rounded.log2_().round_().exp2_()
    layer, plain = Layer(spec, device, weights), Layer(SMALL.spec(BLOCK), device, weights)
    assert bool(layer.store._exact_layers) != powers_of_two
    for tokens in (1, 16):
        batch = layer.batch(tokens)
        assert relative_error(layer(*batch), plain(*batch)) < 0.025


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["block", "mx", "mx-a16"])
@pytest.mark.parametrize("shape", [Shape(32, 4, 2880, 2880), Shape(60, 6, 2048, 1408)], ids=str)
def test_real_shapes_at_odd_sizes_and_with_skewed_routing(shape, name):
    layer = Layer(shape.spec(SCHEMES[name]), torch.device("cuda"), chunk=4096)
    for tokens, skew in ((1, 0), (2, 0), (3, 0), (100, 0), (100, 3), (3000, 0), (3000, 3)):
        batch = layer.batch(tokens, skew)
        layer.poison()
        assert layer.error(*batch) < layer.bound
        assert torch.equal(layer(*batch), layer(*batch))


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements_of_pairs():
    layer = Layer(Shape(16, 8, 2048, 128).spec(BLOCK), torch.device("cuda"), chunk=8192)
    batch = layer.batch(140_000)
    expected = exact_experts(layer.spec, layer.weights, *(part[-64:] for part in batch))
    assert relative_error(layer(*batch)[-64:], expected) < layer.bound


@pytest.mark.gpu
def test_a_graph_survives_a_larger_batch_and_harms_no_other_tensor():
    layer = Layer(SMALL.spec(BLOCK), torch.device("cuda"), chunk=4096)
    batch, number = layer.batch(8), torch.zeros(1, dtype=torch.int32, device="cuda")
    eager, graph = layer(*batch), torch.cuda.CUDAGraph()
    out = torch.empty_like(eager)
    with torch.cuda.graph(graph):
        layer.store.program(0)(number, *batch, out)
    layer(*layer.batch(4096))
    others = [torch.full((size,), 3.0, device="cuda") for size in (64, 4096, 1 << 20) * 8]
    graph.replay()
    assert torch.equal(out, eager)
    assert all((other == 3).all() for other in others)
