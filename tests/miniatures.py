"""Tiny random models of every family, and quantized miniatures of real checkpoints.

transformers builds and saves each, so the tensors have the family's own names. They have no
tokenizer: feed them ids below `VOCABULARY`.
"""

import copy
import math
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from tests.synthetic import E2M1, compressed_tensors, save

VOCABULARY = 320

_BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "hidden_act": "silu",
    "max_position_embeddings": 512,
    "initializer_range": 0.05,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LOCAL = _BASE | {"num_local_experts": 8, "head_dim": 64}
_QWEN = _BASE | {"num_experts": 8, "moe_intermediate_size": 256, "head_dim": 64}
_HYBRID = _QWEN | {
    "shared_expert_intermediate_size": 128,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_ROUTED = _BASE | {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "moe_intermediate_size": 256,
    "n_group": 1,
    "topk_group": 1,
}
# kv_a_proj_with_mqa has 128 + 32 rows: a ragged block, like the real model's 512 + 64.
_LATENT = _ROUTED | {
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
    "moe_layer_freq": 1,
}
_V3 = _LATENT | {
    "n_group": 4,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
_M3_TEXT = _LOCAL | {
    "num_hidden_layers": 3,
    "moe_layer_freq": [0, 1, 1],
    "hidden_act": "swigluoai",
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "dense_intermediate_size": 384,
    "shared_intermediate_size": 256,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.0,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "use_gemma_norm": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_head",
    "rope_theta": 5000000,
    "rotary_dim": 32,
    "partial_rotary_factor": 0.5,
    "num_mtp_modules": 1,
    "sparse_attention_config": {
        "use_sparse_attention": True,
        "sparse_index_dim": 64,
        "sparse_num_index_heads": 2,
        "sparse_topk_blocks": 16,
        "sparse_block_size": 128,
        "sparse_local_block": 1,
        "sparse_attention_freq": [0, 1, 1],
    },
}

# config.json's keys, by model_type. Several have sizes that are not multiples of 128.
FAMILIES = {
    "qwen2_moe": _QWEN | {"moe_intermediate_size": 192, "shared_expert_intermediate_size": 128},
    "qwen3_moe": _QWEN | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
    "qwen3_next": _HYBRID,
    "qwen3_5_moe_text": _HYBRID,
    "deepseek_v2": _LATENT | {"q_lora_rank": None, "moe_intermediate_size": 160},
    "deepseek_v3": _V3,
    "deepseek_v32": _V3 | {"index_n_heads": 2, "index_head_dim": 64, "index_topk": 64},
    "glm4_moe": _ROUTED | {"head_dim": 64, "attention_bias": True},
    "mixtral": _LOCAL,
    "minimax_m2": _LOCAL,
    "minimax_m3_vl": {
        "text_config": _M3_TEXT,
        "vision_config": {
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        },
        "projector_hidden_size": 64,
        "image_token_index": VOCABULARY + 1,
        "video_token_index": VOCABULARY + 2,
    },
    "llama4_text": _LOCAL
    | {
        "num_hidden_layers": 4,
        "num_experts_per_tok": 1,
        "interleave_moe_layer_step": 2,
        "intermediate_size": 128,
        "intermediate_size_mlp": 256,
    },
    "gpt_oss": _LOCAL | {"hidden_size": 160, "intermediate_size": 160, "swiglu_limit": 7.0},
    "granitemoe": _BASE | {"num_local_experts": 8, "intermediate_size": 128},
    "olmoe": _BASE | {"num_experts": 8},
    "laguna": _QWEN
    | {
        "shared_expert_intermediate_size": 128,
        "num_hidden_layers": 3,
        "mlp_layer_types": ["dense", "sparse", "sparse"],
    },
}


def build(family, seed=0, **overrides):
    """A bf16 transformers model. Biases, which start as zeros, are made to matter."""
    keys = copy.deepcopy(FAMILIES.get(family, {}) | overrides)
    config = transformers.AutoConfig.for_model(family, **keys)
    multimodal = "vision_config" in keys
    auto = transformers.AutoModelForImageTextToText if multimodal else None
    torch.manual_seed(seed)
    model = (auto or transformers.AutoModelForCausalLM).from_config(config, dtype=torch.bfloat16)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("bias") and not tensor.any():
                tensor.normal_(std=0.1)
    return model.eval()


def write(folder, family, seed=0, **overrides):
    build(family, seed, **overrides).save_pretrained(folder)
    return Path(folder)


_BLOCK_FP8 = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "quant_method": "fp8",
    "weight_block_size": [128, 128],
}

# The family, its config's further keys, the stored format, and the scales' name and dtype.
QUANTIZED = {
    "qwen3-235b-fp8": (
        "qwen3_moe",
        {
            "architectures": ["Qwen3MoeForCausalLM"],
            "quantization_config": _BLOCK_FP8
            | {
                "modules_to_not_convert": ["lm_head"]
                + [
                    f"model.layers.{layer}.{name}"
                    for layer in range(2)
                    for name in ("input_layernorm", "mlp.gate", "post_attention_layernorm")
                ]
            },
        },
        ("fp8-block", "weight_scale_inv", torch.bfloat16),
    ),
    "deepseek-v3": (
        "deepseek_v3",
        {
            "architectures": ["DeepseekV3ForCausalLM"],
            "num_nextn_predict_layers": 1,
            "quantization_config": _BLOCK_FP8,
        },
        ("fp8-block", "weight_scale_inv", torch.float32),
    ),
    "minimax-m3-mxfp8": (
        "minimax_m3_vl",
        {
            "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
            "quantization_config": {
                "quant_method": "mxfp8",
                "activation_scheme": "dynamic",
                "weight_block_size": [1, 32],
                "ignored_layers": [
                    "lm_head",
                    "model.embed_tokens",
                    "vision_tower",
                    "multi_modal_projector",
                    "patch_merge_mlp",
                    "language_model.model.layers.1.block_sparse_moe.gate",
                    "language_model.model.layers.2.block_sparse_moe.gate",
                ],
            },
        },
        ("mxfp8", "weight_scale_inv", torch.uint8),
    ),
    "glm-4.5-fp8": (
        "glm4_moe",
        {
            "architectures": ["Glm4MoeForCausalLM"],
            "quantization_config": compressed_tensors(
                "fp8-channel", ignore=["lm_head", r"re:.*\.mlp\.gate$"]
            ),
        },
        ("fp8-channel", "weight_scale", torch.float32),
    ),
    "gpt-oss-mxfp4": (
        "gpt_oss",
        {
            "architectures": ["GptOssForCausalLM"],
            "quantization_config": {
                "quant_method": "mxfp4",
                "modules_to_not_convert": [
                    "model.layers.*.self_attn",
                    "model.layers.*.mlp.router",
                    "model.embed_tokens",
                    "lm_head",
                ],
            },
        },
        ("mxfp4", "scales", torch.uint8),
    ),
}

_DECODER_LINEAR = re.compile(r"(language_model\.)?model\.layers\.\d+\..*(_proj\w*|\.w\d)\.weight")


def write_quantized(folder, name, seed=0):
    """Returns the checkpoint's folder, and that of its twin, which holds it dequantized in fp32.

    The twin loads in plain transformers, and is the reference for the checkpoint.
    """
    family, keys, (format, scale_name, scale_dtype) = QUANTIZED[name]
    twin = write(Path(folder, "dequantized"), family, seed)
    config = {"model_type": family, "torch_dtype": "bfloat16"} | FAMILIES[family] | keys
    stored, true = {}, {}
    for key, tensor in load_file(twin / "model.safetensors").items():
        if format == "mxfp4" and key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            stored[f"{key}_blocks"], stored[f"{key}_{scale_name}"], exact = _mxfp4(tensor.mT)
            true[key] = exact.mT
        elif format != "mxfp4" and _DECODER_LINEAR.fullmatch(key):
            scales = key.removesuffix("weight") + scale_name
            stored[key], stored[scales], true[key] = _fp8(tensor, format, scale_dtype)
        else:
            stored[key] = tensor.float() if key.endswith("e_score_correction_bias") else tensor
            true[key] = tensor.float()
    if "num_nextn_predict_layers" in keys:
        _add_prediction_layer(stored, config["num_hidden_layers"])
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    save(twin, plain, true)
    return save(Path(folder, name), config, stored, files=3), twin


def _add_prediction_layer(tensors, layers):
    """DeepSeek's files hold one more layer than `num_hidden_layers`, with experts of its own."""
    last = f"model.layers.{layers - 1}."
    for key in [key for key in tensors if key.startswith(last)]:
        tensors[key.replace(last, f"model.layers.{layers}.")] = tensors[key].clone()


def _fp8(weight, format, scale_dtype):
    rows, columns = weight.shape
    height, width = {"fp8-block": (128, 128), "fp8-channel": (1, columns), "mxfp8": (1, 32)}[format]
    magnitudes = weight.float().abs()[None]
    scales = torch.nn.functional.max_pool2d(magnitudes, (height, width), ceil_mode=True)[0] / 448
    if format == "mxfp8":
        exponents = scales.clamp(min=2.0**-126).log2().ceil()
        stored, scales = (exponents + 127).to(scale_dtype), exponents.exp2()
    else:
        stored = scales.clamp(min=1e-12).to(scale_dtype)
        scales = stored.float()
    each = scales[torch.arange(rows) // height][:, torch.arange(columns) // width]
    values = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
    return values, stored, values.float() * each


def _mxfp4(weight):
    groups = weight.float().unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True).log2() - math.log2(6)).ceil()
    codes = ((groups / exponents.exp2())[..., None] - E2M1).abs().argmin(-1)
    packed = (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)
    exact = (E2M1[codes] * exponents.exp2()).flatten(-2)
    return packed, (exponents[..., 0] + 127).to(torch.uint8), exact
