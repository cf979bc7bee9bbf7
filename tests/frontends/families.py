"""A tiny random model of each family, written by transformers under the family's own names."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

COMMON = {
    "vocab_size": 256,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.05,
    "bos_token_id": None,
    "eos_token_id": None,
}
# Widths of 160 and 192 are not whole scale blocks.
QWEN = {"num_experts": 8, "moe_intermediate_size": 192, "intermediate_size": 256, "head_dim": 64}
SHARED = {**QWEN, "shared_expert_intermediate_size": 128}
HYBRID = {
    **SHARED,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
MIXTRAL = {"num_local_experts": 8, "intermediate_size": 160, "head_dim": 64}
GLM = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 128,
    "intermediate_size": 256,
}
DEEPSEEK = {
    **GLM,
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "q_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
}
FAMILIES = {
    "qwen2_moe": ("Qwen2MoeForCausalLM", SHARED),
    "qwen3_moe": ("Qwen3MoeForCausalLM", {**QWEN, "norm_topk_prob": True}),
    "qwen3_next": ("Qwen3NextForCausalLM", HYBRID),
    "qwen3_5_moe": ("Qwen3_5MoeForCausalLM", HYBRID),
    "deepseek_v2": ("DeepseekV2ForCausalLM", DEEPSEEK),
    "deepseek_v3": ("DeepseekV3ForCausalLM", DEEPSEEK),
    "deepseek_v32": ("DeepseekV32ForCausalLM", {**DEEPSEEK, "index_n_heads": 2}),
    "kimi_k2": ("DeepseekV3ForCausalLM", {**DEEPSEEK, "n_group": 1}),
    "glm4_moe": ("Glm4MoeForCausalLM", {**GLM, "head_dim": 64}),
    "mixtral": ("MixtralForCausalLM", MIXTRAL),
    "minimax_m2": ("MiniMaxM2ForCausalLM", MIXTRAL),
    "minimax_m3": (
        "MiniMaxM3SparseForConditionalGeneration",
        {
            **MIXTRAL,
            "dense_intermediate_size": 256,
            "shared_intermediate_size": 128,
            "rotary_dim": 32,
        },
    ),
    "llama4": (
        "Llama4ForCausalLM",
        {**MIXTRAL, "intermediate_size_mlp": 256, "num_experts_per_tok": 1},
    ),
    "gpt_oss": ("GptOssForCausalLM", {**MIXTRAL, "sliding_window": 16}),
    "granitemoe": ("GraniteMoeForCausalLM", {**MIXTRAL, "attention_multiplier": 0.125}),
    "olmoe": ("OlmoeForCausalLM", {"num_experts": 8, "intermediate_size": 160}),
}
VISION = {
    "hidden_size": 48,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def write(family, folder, seed=0, **changes):
    """Save the model and a tokenizer in `folder`; returns the model, with its own experts."""
    name, sizes = FAMILIES[family]
    architecture, sizes = getattr(transformers, name), {**COMMON, **sizes, **changes}
    if name.endswith("ForConditionalGeneration"):
        sizes = {"text_config": sizes, "vision_config": VISION, "projector_hidden_size": 32}
    torch.manual_seed(seed)
    model = architecture._from_config(architecture.config_class(**sizes), dtype=torch.bfloat16)
    for key, weight in model.state_dict().items():
        # Some families start routers and biases at zero, which would hide mistakes in them.
        if key.endswith(("bias", "gate.weight", "router.weight")):
            weight.normal_(std=0.1)
        elif key.endswith("experts.down_proj"):
            weight.mul_(3)  # so that the routed experts decide the logits
    model.save_pretrained(folder)
    if family == "kimi_k2":
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({**config, "model_type": family}))
    write_tokenizer(folder)
    return architecture.from_pretrained(folder, config=model.config, dtype=torch.bfloat16)


def write_tokenizer(folder):
    """A token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def prompts(count=4, length=32):
    return torch.randint(256, (count, length), generator=torch.Generator().manual_seed(1))


def typical_error(logits, reference):
    """The median token's relative error.

    Rounding can flip a near tie in a random router, and that token then differs entirely.
    """
    logits, reference = (x.float() - x.float().mean(-1, keepdim=True) for x in (logits, reference))
    return ((logits - reference).norm(dim=-1) / reference.norm(dim=-1)).median().item()
