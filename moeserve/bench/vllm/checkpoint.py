"""A random Qwen3-MoE checkpoint that vLLM can run."""

import json
from pathlib import Path

import torch
from torch import Tensor

from moeserve.bench.checkpoints import save, write_checkpoint
from moeserve.bench.shapes import Shape, random_matrix
from moeserve.checkpoint.index import INDEX
from moeserve.spec.scheme import LAYOUTS, Format

HEAD, HEADS, KV_HEADS = 128, 32, 4  # those of Qwen3-30B-A3B
_FILE = "frontend.safetensors"


def write_model(folder: Path, shape: Shape, layers: int, format: Format, vocabulary: int) -> None:
    """Embeddings outweigh attention, so routing follows the token and spreads over all experts."""
    torch.manual_seed(0)
    write_checkpoint(folder, shape, layers, format)
    hidden = shape.hidden
    common = {
        "input_layernorm.weight": torch.ones(hidden),
        "post_attention_layernorm.weight": torch.ones(hidden),
        "self_attn.q_norm.weight": torch.ones(HEAD),
        "self_attn.k_norm.weight": torch.ones(HEAD),
    }
    common = {name: weight.bfloat16() for name, weight in common.items()}
    wide, narrow = HEADS * HEAD, KV_HEADS * HEAD
    sizes = {"q": (wide, hidden), "k": (narrow, hidden), "v": (narrow, hidden), "o": (hidden, wide)}
    for name, size in sizes.items():
        matrix = random_matrix(LAYOUTS[format], 1, *size, "cpu")[0]
        common[f"self_attn.{name}_proj.weight"] = matrix.values
        if matrix.scales is not None:
            common[f"self_attn.{name}_proj.weight_scale_inv"] = matrix.scales

    embeddings = torch.randn(vocabulary, hidden, dtype=torch.bfloat16).mul_(layers)
    tensors: dict[str, Tensor] = {
        "model.embed_tokens.weight": embeddings,
        "model.norm.weight": torch.full([hidden], hidden**-0.5 / layers).bfloat16(),
        "lm_head.weight": embeddings.roll(1, 0),  # each token predicts the next in the vocabulary
    }
    for layer in range(layers):
        gate = {"mlp.gate.weight": (torch.randn(shape.experts, hidden) * hidden**-0.5).bfloat16()}
        tensors |= {f"model.layers.{layer}.{name}": x for name, x in (common | gate).items()}
    save(tensors, folder / _FILE)

    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    weight_map |= dict.fromkeys(tensors, _FILE)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config = json.loads((folder / "config.json").read_text()) | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "dtype": "bfloat16",
        "head_dim": HEAD,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "vocab_size": vocabulary,
        "norm_topk_prob": True,
        "max_position_embeddings": 40960,
    }
    if declared := config.pop("quantization_config"):
        gates = [f"model.layers.{layer}.mlp.gate" for layer in range(layers)]
        skipped = {"activation_scheme": "dynamic", "modules_to_not_convert": ["lm_head", *gates]}
        config["quantization_config"] = declared | skipped
    (folder / "config.json").write_text(json.dumps(config))
