"""A vLLM plugin for tests: torch versions of the CPU operations that the CUDA wheel lacks."""

import torch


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
    outputs = (w2[topk_ids] @ (torch.nn.functional.silu(gate) * up)).squeeze(-1)
    output.copy_((outputs * topk_weights[..., None]).sum(1))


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
