"""The weights that a frontend keeps: attention, gates, dense layers and shared experts."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from moeserve.checkpoint.source import Checkpoint
from moeserve.kernels.linear import QuantLinear


class JoinedLinear(nn.Module):
    """A layer that transformers fuses but the checkpoint quantized in parts: gate and up."""

    def __init__(self, parts: Sequence[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.parts], dim=-1)


@dataclass(frozen=True)
class KeptWeights:
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by their names on disk
    linears: dict[str, nn.Module] = field(default_factory=dict)  # by their names in the model


def _sources(skeleton: PreTrainedModel, names: Sequence[str]) -> dict[str, list[str]]:
    """The names on disk behind each of the model's tensors, in the order that they are joined."""
    transforms = get_model_conversion_mapping(skeleton)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    patterns = [None, *(pattern for each in converters for pattern in each.source_patterns)]
    state, prefix = skeleton.state_dict(), skeleton.base_model_prefix
    found = []
    for name in names:
        target, pattern = rename_source_key(name, renamings, converters, prefix, state)
        if target not in state:
            target, pattern = rename_source_key(name, [], [], prefix, state)
        if target in state:
            found.append((patterns.index(pattern), target, name))
    sources: dict[str, list[str]] = {}
    for _, target, name in sorted(found):
        sources.setdefault(target, []).append(name)
    return sources


def read_weights(checkpoint: Checkpoint, skeleton: PreTrainedModel, quantized: bool) -> KeptWeights:
    """What `skeleton` needs. Without `quantized`, quantized layers come dequantized."""
    modules = {f"{module}.weight": module for module in checkpoint.quantized_linears()}
    on_disk = dict.fromkeys(checkpoint.other_tensors())
    sources = _sources(skeleton, list(on_disk | modules))
    checkpoint.download_tensors(n for names in sources.values() for n in names if n in on_disk)
    in_fp32 = [
        *(skeleton._keep_in_fp32_modules or ()),
        *(skeleton._keep_in_fp32_modules_strict or ()),
    ]

    def linear(module: str) -> QuantLinear:
        matrix, scheme = checkpoint.read_linear(module)
        bias = checkpoint.read_tensor(f"{module}.bias") if f"{module}.bias" in on_disk else None
        return QuantLinear(matrix, bias, scheme.fp8_activations)

    kept = KeptWeights()
    for target, names in sources.items():
        path = target.rpartition(".")[0]
        # Routers subclass nn.Linear or only hold a weight; those, like fp32 layers, stay plain.
        plain = type(skeleton.get_submodule(path)) is not nn.Linear
        plain = plain or any(f".{name}." in f".{target}." for name in in_fp32)
        if quantized and not plain and all(name in modules for name in names):
            parts = [linear(modules[name]) for name in names]
            kept.linears[path] = parts[0] if len(parts) == 1 else JoinedLinear(parts)
    for target, names in sources.items():
        if target.rpartition(".")[0] not in kept.linears:
            for name in names:
                kept.tensors[name] = (
                    checkpoint.read_linear(modules[name])[0].dequantize().bfloat16()
                    if name in modules
                    else checkpoint.read_tensor(name)
                )
    return kept
