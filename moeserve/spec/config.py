"""A model's config.json, read as a description of its experts."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from moeserve.errors import CheckpointError
from moeserve.spec.families import FAMILIES, SWIGLU_OAI, Family
from moeserve.spec.fields import Config, items, magnitude, optional, section, size, wrong
from moeserve.spec.formats import Quantization, read_quantization
from moeserve.spec.model import Activation, ModelSpec
from moeserve.spec.scheme import Scheme

MAX_LAYERS = 4096
MAX_EXPERTS = 32767  # in a layer; an id travels in 16 bits

_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
_ACTIVATIONS = {"silu": Activation(), "swish": Activation(), "swigluoai": SWIGLU_OAI}
# Settings that change an expert's arithmetic in ways that the kernels lack.
_UNSERVED_KEYS = ("routed_expert_hidden_size", "moe_latent_size")
_SWIGLU_KEYS = {"swiglu_limit": "limit", "swiglu_alpha": "alpha", "swiglu_beta": "up_offset"}


def quantization_of(config: Config) -> Quantization:
    key = "quantization_config"
    return read_quantization(section(config, key) or section(section(config, "text_config"), key))


def describe(config: Config) -> ModelSpec:
    """The experts as they are stored. Whatever cannot be served is refused here, by name."""
    text = {**config, **section(config, "text_config")}
    name = _family_name(config, text)
    family = FAMILIES[name]
    for key in _UNSERVED_KEYS:
        if text.get(key):
            raise CheckpointError(f"experts with {key} {text[key]} are not served")
    if text.get("expert_dtype") not in (None, "fp8"):
        raise CheckpointError(f"experts with expert_dtype {text['expert_dtype']!r} are not served")

    experts, top_k = size(text, *_EXPERT_KEYS, most=MAX_EXPERTS), size(text, "num_experts_per_tok")
    if top_k > experts:
        raise wrong("num_experts_per_tok", top_k, f"at most the {experts} experts")
    quantization = quantization_of(config)
    layers = {layer: _scheme(quantization, family, layer) for layer in _moe_layers(text, family)}
    on_input = optional(text, "moe_apply_router_weight_on_input", bool)
    return ModelSpec(
        family=name,
        experts=experts,
        top_k=top_k,
        hidden=size(text, "hidden_size"),
        intermediate=size(text, family.intermediate_key),
        layers=layers,
        activation=_activation(text, family),
        bias=family.bias,
        weight_on_input=family.weight_on_input or bool(on_input),
    )


def _family_name(config: Config, text: Config) -> str:
    inner, outer = optional(text, "model_type", str), optional(config, "model_type", str)
    if inner is None:
        raise CheckpointError("the config has no model_type")
    name = inner.removesuffix("_text")
    shown = repr(inner) if outer in (None, inner) else f"{outer!r} ({inner!r})"
    counts = [value for key, value in text.items() if "expert" in key]
    # A known family that lacks the keys has a damaged config, which `size` reports.
    if not any(counts) and (counts or name not in FAMILIES):
        raise CheckpointError(f"model_type {shown} is a dense model: it has no experts to serve")
    if name not in FAMILIES:
        raise CheckpointError(f"model_type {shown} is not served; these are: {', '.join(FAMILIES)}")
    return name


def _moe_layers(text: Config, family: Family) -> list[int]:
    """Multi-token-prediction layers come after `num_hidden_layers`, and so are left out."""
    count = size(text, "num_hidden_layers", most=MAX_LAYERS)
    if kinds := items(text, "mlp_layer_types", str):
        sparse = [kind == "sparse" for kind in kinds]
    elif isinstance(text.get("moe_layer_freq"), list):
        sparse = [bool(flag) for flag in items(text, "moe_layer_freq", int)]
    elif text.get("moe_layers") is not None:
        listed = set(items(text, "moe_layers", int))
        sparse = [layer in listed for layer in range(count)]
    else:
        first = optional(text, "first_k_dense_replace", int)
        every = optional(text, "moe_layer_freq", int) or 1
        step = (
            optional(text, "decoder_sparse_step", int)
            or optional(text, "interleave_moe_layer_step", int)
            or 1
        )
        dense = set(items(text, "mlp_only_layers", int))
        sparse = [
            layer >= (family.dense_layers if first is None else first)
            and layer % every == 0
            and (layer + 1) % step == 0
            and layer not in dense
            for layer in range(count)
        ]
    if len(sparse) < count:
        raise CheckpointError(f"the config gives the kinds of {len(sparse)} of its {count} layers")
    layers = [layer for layer in range(count) if sparse[layer]]
    if not layers:
        raise CheckpointError(f"all {count} layers are dense: the model has no experts to serve")
    return layers


def _scheme(quantization: Quantization, family: Family, layer: int) -> Scheme:
    """That of expert 0. The others are checked against it when their tensors are read."""

    def of(name: str) -> Scheme:
        return quantization(f"model.layers.{layer}.{name.format(0)}")

    spellings = family.spellings()
    own = {name.format(0): of(name) for name in spellings[0]}
    if len(set(own.values())) > 1:
        shown = ", ".join(f"{name} is {scheme.format}" for name, scheme in own.items())
        raise CheckpointError(
            f"the projections of layer {layer}'s experts are quantized differently ({shown});"
            " they must share one scheme"
        )
    # The config does not say which spelling the files use. But if it treats one's three names
    # unlike any other name in their place, it was written for that one.
    for names in spellings:
        with suppress(CheckpointError):  # a module that may not exist is no reason to refuse
            scheme, *others = set(map(of, names))
            if not others and scheme != of(names[0].rpartition(".")[0] + ".?"):
                return scheme
    return own.popitem()[1]


def _activation(text: Config, family: Family) -> Activation:
    name = optional(text, "hidden_act", str) or "silu"
    if name.lower() not in _ACTIVATIONS:
        raise CheckpointError(
            f"hidden_act {name!r} is not served; these are: {', '.join(_ACTIVATIONS)}"
        )
    activation = family.activation or _ACTIVATIONS[name.lower()]
    for key, value in text.items():
        if not key.startswith("swiglu") or value is None:
            continue
        if key not in _SWIGLU_KEYS:
            raise CheckpointError(f"experts with {key} {value} are not served")
        unlimited = key == "swiglu_limit" and value in (0, math.inf)
        setting: dict[str, Any] = {_SWIGLU_KEYS[key]: None if unlimited else magnitude(text, key)}
        activation = replace(activation, **setting)
    return activation
