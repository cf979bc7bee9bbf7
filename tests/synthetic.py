"""Small checkpoints of experts alone, with the true weights that they stand for.

Stored values and scales are drawn at random and multiplied out here, without moeserve's own
quantizer or loader, so that those can be tested against them.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def compressed_tensors(format, activations="token", **extra):
    """The quantization_config that llm-compressor writes. `activations=None` is weight-only."""
    weights = {"type": "float", "symmetric": True, "dynamic": False, "num_bits": 8} | {
        "fp8-block": {"strategy": "block", "block_structure": [128, 128]},
        "fp8-channel": {"strategy": "channel"},
        "fp8-tensor": {"strategy": "tensor"},
        "mxfp8": {"strategy": "group", "group_size": 32},
        "mxfp4": {"strategy": "group", "group_size": 32, "num_bits": 4},
    }[format]
    inputs = activations and {
        "type": "float",
        "symmetric": True,
        "num_bits": 8,
        "strategy": activations.removeprefix("static-"),
        "dynamic": not activations.startswith("static-"),
    }
    packing = {"mxfp8": "mxfp8-quantized", "mxfp4": "mxfp4-pack-quantized"}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": packing.get(format, "float-quantized"),
        "config_groups": {"group_0": group},
        **extra,
    }


# By format: the usual declaration, and the names of the values and the scales under it.
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
DECLARATIONS = {
    "fp8-block": (_FP8 | {"weight_block_size": [128, 128]}, "weight", "weight_scale_inv"),
    "fp8-channel": (compressed_tensors("fp8-channel"), "weight", "weight_scale"),
    "fp8-tensor": (_FP8, "weight", "weight_scale"),
    "mxfp8": (
        _FP8 | {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        "weight",
        "weight_scale_inv",
    ),
    "mxfp4": (compressed_tensors("mxfp4"), "weight_packed", "weight_scale"),
    "bf16": (None, "weight", None),
}


def random_matrix(format, rows, columns, generator, gain=1.0, power_of_two=False):
    """Stored values, stored scales and true fp32 weights. Neighbouring scales differ up to 8x."""
    normal = torch.randn(rows, columns, generator=generator)
    size = gain / math.sqrt(columns)
    if format == "bf16":
        values = (normal * size).bfloat16()
        return values, None, values.float()
    if format == "mxfp4":
        codes = torch.randint(16, (rows, columns), generator=generator, dtype=torch.uint8)
        values, numbers = codes[:, 0::2] | codes[:, 1::2] << 4, E2M1[codes.long()]
        size /= 3
    else:
        values = (normal * 96).clamp(-448, 448).to(torch.float8_e4m3fn)
        numbers = values.float()
        size /= 96
    height, width = {
        "fp8-block": (128, 128),
        "fp8-channel": (1, columns),
        "fp8-tensor": (rows, columns),
    }.get(format, (1, 32))
    grid = math.ceil(rows / height), math.ceil(columns / width)
    exponents = torch.rand(grid, generator=generator) * 3 - 2 + math.log2(size)
    if power_of_two or format.startswith("mx"):
        exponents = exponents.round()
    scales = torch.exp2(exponents)
    true = numbers * scales[torch.arange(rows) // height][:, torch.arange(columns) // width]
    if format.startswith("mx"):
        scales = (exponents + 127).to(torch.uint8)
    return values, scales.reshape(()) if format == "fp8-tensor" else scales, true


def save(folder, config, tensors, files=1):
    """With several files, tensors are cut into runs in their own order, and indexed."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    names, weight_map = list(tensors), {}
    for number in range(files):
        file = f"model-{number + 1:05}-of-{files:05}" if files > 1 else "model"
        run = names[len(names) * number // files : len(names) * (number + 1) // files]
        part = {name: tensors[name].contiguous().clone() for name in run}
        save_file(part, folder / f"{file}.safetensors", {"format": "pt"})
        weight_map |= dict.fromkeys(run, f"{file}.safetensors")
    if files > 1:
        index = {"metadata": {}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return folder


@dataclass
class Synthetic:
    """Edit `config` and `tensors` freely before `save`."""

    config: dict
    tensors: dict  # as on disk
    weights: dict  # by layer: true fp32 gate [E, I, H], up [E, I, H] and down [E, H, I]
    folder: Path | None = None

    def save(self, folder, files=1):
        self.folder = save(folder, self.config, self.tensors, files)
        return self

    def batch(self, tokens=16, seed=0, dtype=torch.bfloat16):
        """Gaussian hidden states, distinct int32 ids and fp32 routing weights."""
        generator = torch.Generator().manual_seed(seed)
        hidden = torch.randn(tokens, self.config["hidden_size"], generator=generator)
        scores = torch.randn(tokens, self.config["num_experts"], generator=generator)
        best, ids = scores.topk(self.config["num_experts_per_tok"])
        return hidden.to(dtype), ids.int(), best.softmax(-1)

    def reference(self, layer, hidden, ids, topk_weights):
        """float64 arithmetic on the true weights, returned as fp32."""
        limit = self.config.get("swiglu_limit", math.inf)
        out = torch.zeros(hidden.shape, dtype=torch.float64)
        for expert, matrices in enumerate(zip(*self.weights[layer], strict=True)):
            gate, up, down = (matrix.double() for matrix in matrices)
            tokens, choices = torch.where(ids == expert)
            x = hidden[tokens].double()
            inner = torch.nn.functional.silu((x @ gate.T).clamp(max=limit))
            inner = inner * (x @ up.T).clamp(-limit, limit)
            out.index_add_(0, tokens, inner @ down.T * topk_weights[tokens, choices, None])
        return out.float()


def build(
    format="fp8-block",
    *,
    layers=2,
    experts=8,
    top_k=2,
    hidden=256,
    intermediate=256,
    seed=0,
    gains=(1.0, 1.0, 1.0),  # of gate, up and down: roughly, the output's size over the input's
    power_of_two=False,
    bf16_layers=(),  # kept in 16 bits, and put on the ignore list
    **config,
):
    """A Qwen3-MoE checkpoint's experts, stored in `format`, with one tensor per projection."""
    generator = torch.Generator().manual_seed(seed)
    shapes = [(intermediate, hidden), (intermediate, hidden), (hidden, intermediate)]
    tensors, weights = {}, {}
    for layer in range(layers):
        stored = "bf16" if layer in bf16_layers else format
        _, values_name, scales_name = DECLARATIONS[stored]
        stacks = [], [], []
        for expert in range(experts):
            for name, shape, gain, stack in zip(PROJECTIONS, shapes, gains, stacks, strict=True):
                values, scales, true = random_matrix(stored, *shape, generator, gain, power_of_two)
                module = f"model.layers.{layer}.mlp.experts.{expert}.{name}"
                tensors[f"{module}.{values_name}"] = values
                if scales is not None:
                    tensors[f"{module}.{scales_name}"] = scales
                stack.append(true)
        weights[layer] = tuple(map(torch.stack, stacks))
    base = {
        "model_type": "qwen3_moe",
        "hidden_act": "silu",
        "hidden_size": hidden,
        "moe_intermediate_size": intermediate,
        "num_experts": experts,
        "num_experts_per_tok": top_k,
        "num_hidden_layers": layers,
    }
    if declared := DECLARATIONS[format][0]:
        key = "ignore" if "config_groups" in declared else "modules_to_not_convert"
        base["quantization_config"] = declared | {key: [f"model.layers.{n}" for n in bf16_layers]}
    return Synthetic(base | config, tensors, weights)


def write(folder, format="fp8-block", *, files=1, **options):
    return build(format, **options).save(folder, files)
