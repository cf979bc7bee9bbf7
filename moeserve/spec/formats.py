"""Each tool's `quantization_config`, read as a scheme for every module."""

from collections.abc import Callable

from moeserve.errors import CheckpointError
from moeserve.spec.fields import Config, items, optional, section, wrong
from moeserve.spec.patterns import Patterns
from moeserve.spec.scheme import BLOCK, MX_GROUP, UNQUANTIZED, Format, Scheme

# From a module's name. It raises for a module in a format that is not served, and only when asked,
# so that a model is not refused for a part that nobody loads.
Quantization = Callable[[str], Scheme]

_SKIP_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_E4M3 = (None, "e4m3", "e4m3fn", "float8_e4m3fn")
_BLOCKS: dict[tuple[int, ...], Format] = {
    (BLOCK, BLOCK): Format.FP8_BLOCK,
    (1, MX_GROUP): Format.MXFP8,
}
_MX_BITS = {8: Format.MXFP8, 4: Format.MXFP4}


def read_quantization(declared: Config) -> Quantization:
    if not declared:
        return lambda module: UNQUANTIZED
    method = optional(declared, "quant_method", str)
    if method is None and "quant_algo" in declared:
        method = "modelopt"
    method = str(method).lower().replace("_", "-")
    if method not in _METHODS:
        raise _refusal(f"quant_method {declared.get('quant_method')!r}")
    scheme = _METHODS[method](declared)
    skipped = Patterns(entry for key in _SKIP_KEYS for entry in items(declared, key, str))
    return lambda module: UNQUANTIZED if skipped.find(module) else scheme(module)


def _refusal(what: str) -> CheckpointError:
    return CheckpointError(
        f"{what} is not served; use a checkpoint in FP8 (e4m3), MXFP8, MXFP4 or 16 bits"
    )


def _block_format(key: str, shape: list[int]) -> Format:
    if tuple(shape) in _BLOCKS:
        return _BLOCKS[tuple(shape)]
    raise CheckpointError(f"{key} {shape} is not served; blocks must be [128, 128] or [1, 32]")


def _fp8(declared: Config) -> Quantization:
    for key, served in [
        ("fmt", _E4M3),
        ("store_dtype", (None, "fp8", *_E4M3)),
        ("scale_fmt", (None, "float", "ue8m0")),
        ("activation_scheme", (None, "dynamic", "static")),
    ]:
        if declared.get(key) not in served:
            raise _refusal(f"{key} {declared[key]!r}")
    block = items(declared, "weight_block_size", int)
    if declared["quant_method"].lower() == "mxfp8":
        block = block or [1, MX_GROUP]
    scheme = Scheme(
        _block_format("weight_block_size", block) if block else Format.FP8_TENSOR,
        ue8m0=declared.get("scale_fmt") == "ue8m0",
        static_activations=declared.get("activation_scheme") == "static",
    )
    return lambda module: scheme


def _mxfp4(declared: Config) -> Quantization:
    """gpt-oss: weight-only, and only the experts."""
    scheme = Scheme(Format.MXFP4, fp8_activations=False)
    return lambda module: scheme if "experts" in module.split(".") else UNQUANTIZED


def _compressed_tensors(declared: Config) -> Quantization:
    if (sparsity := section(declared, "sparsity_config").get("format", "dense")) != "dense":
        raise _refusal(f"the sparsity format {sparsity!r}")
    transforms = section(section(declared, "transform_config"), "config_groups")
    for name in transforms:
        for step in items(section(transforms, name), "apply", dict):
            # The other locations rotate activations at run time.
            if step.get("location") not in ("weight_input", "weight_output"):
                raise CheckpointError(
                    f"transform_config {name} at location {step.get('location')!r} is not served;"
                    " only transforms that are folded into the weights are"
                )
    sections = section(declared, "config_groups")
    groups = {
        target: section(sections, name)
        for name in sections
        for target in items(section(sections, name), "targets", str)
    }
    targets = Patterns(groups)

    def scheme(module: str) -> Scheme:
        group = groups.get(targets.find(module) or "Linear")
        if not group or not group.get("weights"):
            return UNQUANTIZED
        return _group_scheme(group, group.get("format") or declared.get("format"))

    return scheme


def _group_scheme(group: Config, packing: object) -> Scheme:
    weights, inputs = section(group, "weights"), section(group, "input_activations")
    for name, args in [("weights", weights), ("activations", inputs)]:
        if args and (args.get("type") != "float" or args.get("symmetric") is False):
            kind = f"{args.get('type', 'int')}{args.get('num_bits')}"
            kind = f"asymmetric {kind}" if args.get("symmetric") is False else kind
            raise _refusal(f"compressed-tensors {packing} with {kind} {name}")
    if group.get("output_activations"):
        raise _refusal("compressed-tensors with output_activations")
    bits, strategy = optional(weights, "num_bits", int), weights.get("strategy")
    if strategy == "group" and weights.get("group_size") == MX_GROUP and bits in _MX_BITS:
        format = _MX_BITS[bits]
    elif strategy == "block" and bits == 8:
        format = _block_format("block_structure", items(weights, "block_structure", int))
    elif strategy in ("tensor", "channel") and bits == 8:
        format = Format(f"fp8-{strategy}")
    else:
        raise _refusal(
            f"compressed-tensors {packing} ({bits}-bit weights, strategy {strategy},"
            f" group_size {weights.get('group_size')})"
        )
    static = bool(inputs) and not inputs.get("dynamic")
    return Scheme(format, fp8_activations=bool(inputs), static_activations=static)


_MODELOPT = {
    "FP8": Scheme(Format.FP8_TENSOR, static_activations=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(Format.FP8_CHANNEL),
    "FP8_BLOCK_SCALES": Scheme(Format.FP8_BLOCK),
    "FP8_PB_WO": Scheme(Format.FP8_BLOCK, fp8_activations=False),
    "MXFP8": Scheme(Format.MXFP8),
    "NONE": UNQUANTIZED,
}


def _modelopt(declared: Config) -> Quantization:
    layers = section(declared, "quantized_layers")
    names = Patterns(layers)
    if not declared.get("quant_algo") and not declared.get("kv_cache_quant_algo"):
        raise CheckpointError("the ModelOpt config has no quant_algo")

    def scheme(module: str) -> Scheme:
        algorithm = str(declared.get("quant_algo")).upper()
        if algorithm == "MIXED_PRECISION":
            name = names.find(module)
            algorithm = str(name and section(layers, name).get("quant_algo")).upper()
        if algorithm not in _MODELOPT:
            raise _refusal(f"ModelOpt {algorithm}")
        return _MODELOPT[algorithm]

    return scheme


def _auto_round(declared: Config) -> Quantization:
    for key in ("rotation_config", "hadamard_config", "transform_config"):
        if declared.get(key):
            raise _refusal(f"auto-round with {key}")
    blocks = declared.get("block_name_to_quantize") or "layers"
    if isinstance(blocks, str):
        blocks = blocks.split(",")
    elif not isinstance(blocks, list):
        raise wrong("block_name_to_quantize", blocks, "a string or a list")
    quantized = Patterns(str(block).strip() for block in blocks)
    overrides = section(declared, "extra_config")
    names = Patterns(overrides)

    def scheme(module: str) -> Scheme:
        name = names.find(module)
        if not name and not quantized.find(module):
            return UNQUANTIZED
        settings = {**declared, **(section(overrides, name) if name else {})}
        bits, kind = optional(settings, "bits", int) or 0, str(settings.get("data_type"))
        if bits >= 16:
            return UNQUANTIZED
        group = settings.get("group_size")
        if "mx_fp" not in kind or "e5m2" in kind or bits not in _MX_BITS or group != MX_GROUP:
            raise _refusal(f"auto-round data_type {kind!r} ({bits} bits, group_size {group})")
        weight_only = (optional(settings, "act_bits", int) or 16) >= 16
        return Scheme(_MX_BITS[bits], fp8_activations=not weight_only)

    return scheme


_METHODS: dict[str, Callable[[Config], Quantization]] = {
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "mxfp8": _fp8,
}
