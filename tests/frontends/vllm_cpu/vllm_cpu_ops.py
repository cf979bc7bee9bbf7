"""A vLLM plugin for tests: torch versions of the CPU operations that the CUDA wheel lacks."""

import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from torch.nn.functional import normalize, silu, softplus


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """The caches are `[blocks, kv_heads, block, dim]`."""
    live = (slots >= 0).nonzero()[:, 0]
    blocks, offsets = slots[live] // key_cache.shape[2], slots[live] % key_cache.shape[2]
    key_cache[blocks, :, offsets] = key[live]
    value_cache[blocks, :, offsets] = value[live]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, **options):
    starts = query_start_loc.tolist()
    for row, length in enumerate(seq_lens.tolist()):
        tokens = slice(starts[row], starts[row + 1])
        blocks = options["block_table"][row, : -(-length // key_cache.shape[2])].long()
        q = query[tokens].transpose(0, 1).float()
        k, v = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float()
            for cache in (key_cache, value_cache)
        )
        k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
        age = torch.arange(length - q.shape[1], length)[:, None] - torch.arange(length)
        window = options["sliding_window"] if options["sliding_window"] > 0 else length
        scores = (q @ k.mT * options["scale"]).masked_fill((age < 0) | (age >= window), -torch.inf)
        if (sinks := options["s_aux"]) is not None:
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(*q.shape[:2], 1)], -1)
        output[tokens] = (scores.softmax(-1)[..., :length] @ v).transpose(0, 1)


def run_experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, **_):
    """vLLM's own experts: plain SwiGLU, for multi-token prediction."""
    gate, up = (w1[topk_ids] @ hidden_states[:, None, :, None]).chunk(2, dim=2)
    outputs = (w2[topk_ids] @ (silu(gate) * up)).squeeze(-1)
    output.copy_((outputs * topk_weights[..., None]).sum(1))


def gated_delta(layer, batch, qkv, b, a, out):
    """Qwen3-Next's linear attention, a token at a time."""
    histories, states = layer.kv_cache  # [slots, taps - 1, channels] and [slots, heads, V, K]
    taps, starts = layer.conv1d.weight[:, 0].T.float(), batch.non_spec_query_start_loc.tolist()
    for row, slot in enumerate(batch.non_spec_state_indices_tensor.tolist()):
        history, state = histories[slot], states[slot].float()
        if batch.has_initial_state is not None and not batch.has_initial_state[row]:
            history.zero_(), state.zero_()
        for token in range(starts[row], starts[row + 1]):
            window = torch.cat([history, qkv[token, None]])
            history.copy_(window[1:])
            mixed = silu((window * taps).sum(0, keepdim=True))
            q, k, v = (x[0, 0] for x in layer.rearrange_mixed_qkv(mixed))
            q, k = (normalize(x).repeat_interleave(len(v) // len(x), 0)[..., None] for x in (q, k))
            decay = layer.A_log.float().exp() * softplus(a[token].float() + layer.dt_bias)
            state = state * (-decay).exp()[:, None, None]
            state += (v[..., None] - state @ k) * b[token].sigmoid()[:, None, None] * k.mT
            out[token] = (state @ q)[..., 0] * q.shape[1] ** -0.5
        states[slot] = state


def gemma_norm(x, weight, eps, residual=None, mxfp8=False):
    x = (x if residual is None else residual.add_(x)).float()
    return (torch.rms_norm(x, x.shape[-1:], 1 + weight.float(), eps).bfloat16(), None)


def norm_and_rotate(qkv, q_norm, k_norm, table, positions, heads, kv_heads, width, eps, **_):
    """MiniMax-M3's queries and keys, in place."""
    q, k, _ = qkv.unflatten(1, (-1, len(q_norm))).split([heads, kv_heads, kv_heads], 1)
    cos, sin = table[positions, None].float().chunk(2, -1)
    for x, weight in (q, q_norm), (k, k_norm):
        x.copy_(gemma_norm(x, weight, eps)[0])
        first, second = x[..., :width].chunk(2, -1)
        x[..., :width] = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def supply_newer_families():
    from vllm import _cpu_ops, _custom_ops
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
    from vllm.model_executor.models.deepseek_v2 import DeepseekV2Attention

    del _cpu_ops.causal_conv1d_weight_pack
    gdn_attention._cpu_gdn_attention_nonspec = gated_delta
    _custom_ops.fused_minimax_m3_qknorm_rope_kv_insert = norm_and_rotate
    kernels = "vllm.models.minimax_m3.nvidia.ops"
    sys.modules[f"{kernels}.norm_mxfp8"] = SimpleNamespace(gemma_rmsnorm_mxfp8=gemma_norm)
    unfused = SimpleNamespace(can_fuse_gemm1=lambda *_: False)
    sys.modules[kernels] = SimpleNamespace(dense_gemm1_mxfp8=unfused)
    # Qwen3.5 and MiniMax-M3 import it for images; PyPI's build does not load under a CPU torch.
    for part in ("", ".transforms", ".transforms.v2"):
        sys.modules[f"torchvision{part}"] = MagicMock(__spec__=MagicMock())
    # DeepSeek-V3.2's indexer keeps every token of a sequence shorter than `index_topk`.
    dense = DeepseekV2Attention.__init__
    DeepseekV2Attention.__init__ = lambda self, topk_indices_buffer, **named: dense(self, **named)


def register():
    from vllm import _cpu_ops
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # saves importing vLLM once more
    CPUUnquantizedExperts.process_weights_after_loading = lambda *_: None
    CPUUnquantizedExperts.apply = run_experts
    torch.ops._C.init_cpu_memory_env = lambda *_, **__: None
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: None
    _cpu_ops.cpu_attn_reshape_and_cache = write_cache
    _cpu_ops.cpu_attention_with_kv_cache = attend
    supply_newer_families()
