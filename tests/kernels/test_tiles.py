from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moeserve.errors import InvalidRequest
from moeserve.kernels.gpu import Gpu
from moeserve.kernels.problem import Gemm, activation_type
from moeserve.kernels.tiles import Kernel, expert_tiles, linear_tiles
from moeserve.spec.model import Activation
from moeserve.spec.scheme import Layout

H100 = Gpu("H100", 90, 132, 232_448)
L40S = Gpu("L40S", 89, 142, 101_376)
A10 = Gpu("A10", 86, 72, 101_376)


def gemms(gpu, hidden=2048, width=768, sizes=(1, 1)):
    flags = (False, True, False, True, *sizes, gpu.fp8, gpu.chains)
    down = Gemm(hidden, width, width, hidden, *flags, top_k=8)
    return replace(down, n=2 * width, k=hidden, activation=Activation()), down


def test_a_gpu_without_fp8_multiplies_in_16_bits():
    assert activation_type(Layout.BLOCK, A10, False, True) == torch.float16
    assert activation_type(Layout.BLOCK, L40S, False, True) == torch.uint8


def test_a_gpu_that_is_too_old_is_refused_by_name():
    with pytest.raises(InvalidRequest, match=r"Tesla T4 has compute capability 7\.5.*need 8\.0"):
        Gpu("Tesla T4", 75, 40, 65_536)


@given(
    st.sampled_from([H100, L40S, A10]),
    st.integers(1, 8192),
    st.integers(1, 64),
    st.sampled_from([(1, 1), (1, 2), (2, 2)]),
    st.floats(0.001, 1),
)
def test_every_batch_size_has_a_tile_that_fits(gpu, tokens, blocks, sizes, share):
    gate_up, down = gemms(gpu, 128 * blocks, sizes=sizes)
    first, second = expert_tiles(gate_up, down, tokens, 128, share, gpu)
    linear = replace(down, top_k=0)
    assert (first.kernel, first.height) == (second.kernel, second.height)
    spans = linear_tiles(linear, tokens, gpu)
    assert [row for span, _ in spans for row in range(tokens)[span]] == list(range(tokens))
    for gemm, tile in ((gate_up, first), (down, second), *((linear, tile) for _, tile in spans)):
        if tile.kernel is not Kernel.GEMV:
            outputs = tile.width * (2 if gemm.gated and tile.kernel is Kernel.PORTABLE else 1)
            stage = tile.depth * (outputs * sizes[0] + tile.height * sizes[1])
            assert tile.stages >= 2 and tile.stages * stage <= gpu.shared_memory


@pytest.mark.parametrize("gpu", [H100, L40S])
def test_all_token_counts_share_four_variants(gpu):
    assert len({expert_tiles(*gemms(gpu), tokens, 128, 1, gpu) for tokens in range(1, 8193)}) == 4


def test_a_half_empty_last_wave_takes_short_tiles():
    linear = replace(gemms(H100, hidden=1536)[1], top_k=0)
    heights = {
        rows: [(span.stop, tile.height) for span, tile in linear_tiles(linear, rows, H100)]
        for rows in (16, 512, 2048, 4096)
    }
    assert heights == {
        16: [(16, 16)],
        512: [(512, 64)],
        2048: [(2048, 128)],
        4096: [(2816, 128), (4096, 64)],
    }


def test_a_shard_with_few_experts_expects_more_rows_for_each():
    whole, part = (expert_tiles(*gemms(H100), 512, 128, share, H100)[0] for share in (1, 1 / 32))
    assert (whole.height, part.height) == (64, 128)
