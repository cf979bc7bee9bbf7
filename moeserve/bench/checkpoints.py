"""Random checkpoints of any shape, under Qwen3-MoE's names."""

import json
from pathlib import Path

import torch
from torch import Tensor

from moeserve.bench.shapes import Shape, random_matrix
from moeserve.checkpoint.index import DTYPES, INDEX
from moeserve.errors import InvalidRequest
from moeserve.spec.families import PROJECTIONS
from moeserve.spec.scheme import LAYOUTS, Format

DECLARATIONS = {
    Format.FP8_BLOCK: {"quant_method": "fp8", "weight_block_size": [128, 128]},
    Format.MXFP8: {"quant_method": "mxfp8"},
    Format.BF16: None,
}


def parse_format(text: str) -> Format:
    if text not in DECLARATIONS:
        raise InvalidRequest(f"--format {text} must be one of {', '.join(DECLARATIONS)}")
    return Format(text)


def write_checkpoint(
    folder: Path, shape: Shape, layers: int, format: Format, sparse: bool = False
) -> None:
    """Copies of one random expert, with a tensor per projection and a file per layer.

    Sparse files take no room and no time to write, and read as zeros.
    """
    hidden, inner = shape.hidden, shape.intermediate
    sizes = (inner, hidden), (inner, hidden), (hidden, inner)
    expert = {}
    for name, size in zip(PROJECTIONS, sizes, strict=True):
        matrix = random_matrix(LAYOUTS[format], 1, *size, "cpu")[0]
        expert[f"{name}.weight"] = matrix.values
        if matrix.scales is not None:
            expert[f"{name}.weight_scale_inv"] = matrix.scales
    weight_map: dict[str, str] = {}
    for layer in range(layers):
        tensors = {
            f"model.layers.{layer}.mlp.experts.{number}.{name}": tensor
            for number in range(shape.experts)
            for name, tensor in expert.items()
        }
        save(tensors, folder / f"layer-{layer}.safetensors", sparse)
        weight_map |= dict.fromkeys(tensors, f"layer-{layer}.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    config = {
        "model_type": "qwen3_moe",
        "num_hidden_layers": layers,
        "num_experts": shape.experts,
        "num_experts_per_tok": shape.top_k,
        "hidden_size": hidden,
        "moe_intermediate_size": inner,
        "quantization_config": DECLARATIONS[format],
    }
    (folder / "config.json").write_text(json.dumps(config))


def save(tensors: dict[str, Tensor], path: Path, sparse: bool = False) -> None:
    """In the safetensors library's order. It would need a copy of each tensor that is repeated."""
    stored_as = {f"torch.{name}": stored for stored, (name, _) in DTYPES.items()}
    header, size = {}, 0
    for name in sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)):
        tensor = tensors[name]
        offsets = size, (size := size + tensor.nbytes)
        dtype = stored_as[str(tensor.dtype)]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)
        for name in () if sparse else header:
            file.write(tensors[name].view(torch.uint8).numpy().data)
