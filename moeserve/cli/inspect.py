"""`moeserve inspect`."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

from moeserve.checkpoint.source import Checkpoint
from moeserve.errors import InvalidRequest
from moeserve.spec import memory
from moeserve.spec.model import ModelSpec
from moeserve.spec.scheme import BLOCK, Format
from moeserve.spec.settings import MAX_SHARDS
from moeserve.spec.text import runs, size

# The GiB that CUDA reports, rounded down.
GPUS = {"l4": 22, "l40s": 44, "a100": 79, "h100": 79, "h200": 139, "b200": 178}

_SHOWN_TP = (1, 2, 3, 4, 6, 8, 16)


def command(
    model: Annotated[str, Argument(help="A folder with a config.json, or a Hugging Face name.")],
    revision: Annotated[str | None, Option(help="A branch, tag or commit.")] = None,
    quant: Annotated[str, Option(help="As for serve.")] = "auto",
    copies: Annotated[int, Option(min=1, help="Shards that hold each slice.")] = 1,
    gpu: Annotated[str, Option(help=f"{', '.join(GPUS)}, or a GPU's memory in GiB.")] = "h100",
    check: Annotated[
        bool, Option("--check", help="Also check the weight files, and show the fingerprint.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Describe a model's experts and the shards that they need, from its config alone."""
    gpu_bytes = _gpu_bytes(gpu)
    checkpoint = Checkpoint.open(model, revision, quant)
    report = describe(checkpoint, gpu_bytes, copies)
    if check:
        report["fingerprint"] = checkpoint.fingerprint
    print(json.dumps(report) if as_json else "\n".join(_lines(report)))


def describe(checkpoint: Checkpoint, gpu_bytes: int, copies: int) -> dict[str, Any]:
    stored, spec = checkpoint.stored, checkpoint.spec
    formats: dict[str, list[int]] = {}
    for layer, scheme in stored.layers.items():
        formats.setdefault(scheme.format, []).append(layer)
    schemes = [scheme for scheme in stored.layers.values() if scheme.format is stored.format]
    return {
        "model": checkpoint.files.model,
        "commit": checkpoint.files.commit,
        "family": spec.family,
        "experts": spec.experts,
        "top_k": spec.top_k,
        "hidden": spec.hidden,
        "intermediate": spec.intermediate,
        "moe_layers": list(spec.layers),
        "format": stored.format,
        "layers_by_format": formats,
        "served_format": spec.format,
        "scale_format": "ue8m0" if any(scheme.ue8m0 for scheme in schemes) else None,
        "fp8_activations": any(scheme.fp8_activations for scheme in spec.layers.values()),
        "static_scales_replaced": any(s.static_activations for s in stored.layers.values()),
        "activation": asdict(spec.activation),
        "bias": spec.bias,
        "weight_on_input": spec.weight_on_input,
        "stored_bytes": memory.stored_bytes(stored),
        "expert_bytes": memory.served_bytes(spec),
        "cpu_expert_bytes": memory.served_bytes(spec, "cpu"),
        "gpu_bytes": gpu_bytes,
        "copies": copies,
        "max_tp": math.ceil(spec.intermediate / BLOCK),
        "fits": list(_fits(spec, gpu_bytes, copies)),
    }


def _gpu_bytes(gpu: str) -> int:
    name = gpu.strip().lower()
    try:
        gib = GPUS.get(name) or float(name.removesuffix("gib"))
    except ValueError:
        gib = 0
    if not 0 < gib < 1e6:
        raise InvalidRequest(f"--gpu {gpu} must be {', '.join(GPUS)}, or a number of GiB")
    return int(gib * 2**30)


def _fits(spec: ModelSpec, gpu_bytes: int, copies: int) -> Iterator[dict[str, int]]:
    for tp in range(1, min(math.ceil(spec.intermediate / BLOCK), MAX_SHARDS) + 1):
        if shards := memory.fewest_shards(spec, tp, copies, gpu_bytes, MAX_SHARDS):
            each = memory.even_shard_bytes(spec, shards, tp, copies)
            yield {"tp": tp, "min_shards": shards, "shard_bytes": each}


def _lines(report: dict[str, Any]) -> Iterator[str]:
    for name, value in _facts(report):
        yield f"{name:<13}{value}"
    gpus = f"GPUs of {size(report['gpu_bytes'])} with --copies {report['copies']}"
    if not report["fits"]:
        yield f"\nNo number of shards up to {MAX_SHARDS} fits {gpus}."
        return
    yield f"\nOn {gpus} (--tp may be 1 to {report['max_tp']}):"
    yield f"  {'--tp':<6}{'--shards':<22}fullest shard, at the fewest"
    shown = [fit for fit in report["fits"] if fit["tp"] in _SHOWN_TP] or report["fits"][:1]
    for fit in shown:
        counts = ", ".join(str(fit["min_shards"] + fit["tp"] * more) for more in range(3))
        yield f"  {fit['tp']:<6}{counts + ', ...':<22}{size(fit['shard_bytes'])}"


def _facts(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "model", report["model"] + (f" at {report['commit']}" if report["commit"] else "")
    yield "family", report["family"]
    yield "MoE layers", f"{len(report['moe_layers'])} ({runs(report['moe_layers'])})"
    yield "experts", "{experts} a layer, top {top_k}, {hidden} x {intermediate}".format_map(report)
    yield "arithmetic", ", ".join(_arithmetic(report))

    formats = report["layers_by_format"]
    stored = "; ".join(f"{format} in layers {runs(layers)}" for format, layers in formats.items())
    stored = stored if len(formats) > 1 else report["format"]
    scales = " with ue8m0 scales" if report["scale_format"] else ""
    yield "stored", f"{stored}{scales}, {size(report['stored_bytes'])}"
    how = "as stored"
    if report["served_format"] != report["format"]:
        how = f"{report['served_format']}, quantized at load"
    elif Format.MXFP4 in formats:
        how = "mxfp4 unpacked exactly to FP8"
    on_cpu = size(report["cpu_expert_bytes"])
    yield "served", f"{how}, {size(report['expert_bytes'])} on GPUs ({on_cpu} on CPUs)"

    activations = "FP8 under dynamic power-of-two scales" if report["fp8_activations"] else "16-bit"
    if report["static_scales_replaced"]:
        activations += ", which replace the checkpoint's static scales"
    yield "activations", activations
    if "fingerprint" in report:
        yield "weights", f"complete, fingerprint {report['fingerprint']}"


def _arithmetic(report: dict[str, Any]) -> Iterator[str]:
    activation = report["activation"]
    yield "SwiGLU"
    if activation["limit"]:
        yield f"clamped at {activation['limit']:g}"
    if activation["alpha"] != 1:
        yield f"alpha {activation['alpha']:g}"
    if activation["up_offset"]:
        yield f"up + {activation['up_offset']:g}"
    if report["bias"]:
        yield "biases"
    if report["weight_on_input"]:
        yield "routing weight on the input"
