"""The names under which checkpoints store a projection's values, scales and bias."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from moeserve.checkpoint.index import TensorIndex
from moeserve.errors import CheckpointError
from moeserve.spec.families import FAMILIES, PREFIXES, STACKS
from moeserve.spec.model import ModelSpec
from moeserve.spec.scheme import Format

# What follows a module's name. Stacked experts are often bare parameters, hence the underscores.
VALUES = (".weight", ".weight_packed", "_blocks", "")
SCALES = (".weight_scale_inv", ".weight_scale", "_scale_inv", "_scale", "_scales", "_weight_scale")
BIASES = (".bias", "_bias")
# These would change the arithmetic, so they cannot just be left unread.
_UNSERVED = (".weight_scale_2", ".weight_global_scale", ".pre_quant_scale", ".weight_g_idx")
_ROUTED = re.compile(rf"\.experts\.(\d+\.|{'|'.join(STACKS)})")


@dataclass(frozen=True)
class Names:
    """One projection of some experts: a module for each, or one module that stacks all."""

    modules: Sequence[str]
    stacked: bool
    values: str  # suffixes
    scales: str | None
    bias: str | None

    def tensors(self) -> list[str]:
        suffixes = [s for s in (self.values, self.scales, self.bias) if s is not None]
        return [module + suffix for module in self.modules for suffix in suffixes]


def find_suffix(index: TensorIndex, module: str, suffixes: Sequence[str]) -> str | None:
    return next((suffix for suffix in suffixes if module + suffix in index), None)


def module_names(
    index: TensorIndex, modules: Sequence[str], format: Format, stacked: bool = False
) -> Names:
    """The first module tells how all of them are spelled."""
    first = modules[0]
    bias = find_suffix(index, first, BIASES)
    unread = _UNSERVED if bias else _UNSERVED + BIASES
    if stray := index.among(module + suffix for module in modules for suffix in unread):
        raise CheckpointError(f"the tensor {min(stray)} changes the arithmetic in an unknown way")
    values = find_suffix(index, first, VALUES)
    if values is None:
        raise CheckpointError(f"the checkpoint lacks the tensor {first}{VALUES[0]}")
    scales = find_suffix(index, first, SCALES)
    if scales is not None and format is Format.BF16:
        raise CheckpointError(
            f"the checkpoint has the scale {first}{scales}, but its config says that this module"
            " is not quantized"
        )
    if scales is None and format is not Format.BF16:
        usual = SCALES[:2] if values.startswith(".") else SCALES[2:5]
        raise CheckpointError(
            f"the config says that {first} is {format}, but the checkpoint lacks its scale:"
            f" {' or '.join(first + suffix for suffix in usual)}"
        )
    return Names(modules, stacked, values, scales, bias)


def expert_names(
    index: TensorIndex, spec: ModelSpec, layer: int, experts: Sequence[int]
) -> tuple[Names, Names, Names]:
    """Gate, up and down. `spec` describes the checkpoint as stored."""
    format, spellings = spec.layers[layer].format, FAMILIES[spec.family].spellings()
    for prefix, spelling in product(PREFIXES, spellings):
        modules = [f"{prefix}layers.{layer}.{name}" for name in spelling]
        if not any(_stored(index, module.format(0)) for module in modules):
            continue
        stacked = "{}" not in spelling[0]
        if not stacked and _stored(index, surplus := modules[0].format(spec.experts)):
            raise CheckpointError(
                f"the checkpoint has {surplus}, but its config says {spec.experts} experts"
            )
        gate, up, down = (
            module_names(
                index, [module] if stacked else [*map(module.format, experts)], format, stacked
            )
            for module in modules
        )
        return gate, up, down
    raise CheckpointError(
        f"the checkpoint has no experts for layer {layer} under a name that is known, such as"
        f" model.layers.{layer}.{spellings[0][0].format(0)}.weight"
    )


def _stored(index: TensorIndex, module: str) -> bool:
    return find_suffix(index, module, VALUES) is not None


def is_routed_expert(spec: ModelSpec, tensor: str) -> bool:
    """In any layer, multi-token-prediction ones too. Laguna keeps its router's bias beside them."""
    own = FAMILIES[spec.family].stacks or ()
    return bool(_ROUTED.search(tensor)) or any(f".{stack}." in tensor for stack in own)


def quantized_modules(tensors: Sequence[str]) -> list[str]:
    """Those that have a scale."""
    return [name.rpartition(".")[0] for name in tensors if name.endswith(SCALES[:2])]
