"""`moeserve bench service`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from moeserve.errors import InvalidRequest

CASES = ("latency", "pooling", "prefill", "fanout", "wire")


def command(
    connect: Annotated[str | None, Option(help="A running service's HOST:PORT.")] = None,
    cases: Annotated[str, Option(help="Some of the default's.")] = ",".join(CASES),
    shape: Annotated[str, Option(help="Its own service's: a name, or E,k,H,I.")] = "qwen3-30b",
    layers: Annotated[int | None, Option(min=1, help="48 on a GPU, 2 on a CPU.")] = None,
    tokens: Annotated[str, Option(help="Batch sizes; the largest prefills.")] = "1,32,2048,8192",
    frontends: Annotated[str, Option(help="Counts of frontends to pool.")] = "1,2,4,8,11,14",
    fanout_shards: Annotated[int, Option(min=1, help="For the fanout case.")] = 8,
    wire_shards: Annotated[int, Option(min=1, help="For the wire case.")] = 16,
    seconds: Annotated[float, Option(min=0.01, help="Of each measurement.")] = 1.0,
    vllm: Annotated[bool, Option("--vllm", help="Time vLLM's layer too.")] = False,
    plot: Annotated[Path | None, Option(help="Draw pooling here; needs matplotlib.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON line per result.")] = False,
) -> None:
    """Time the data path and pooling, on random weights or against a running service."""
    import torch

    from moeserve.bench.service.run import Plan, run
    from moeserve.bench.shapes import parse_shape
    from moeserve.spec.scheme import Format, Scheme

    chosen = [case.strip() for case in cases.split(",")]
    if unknown := set(chosen) - set(CASES):
        raise InvalidRequest(f"--cases {sorted(unknown)} must be some of {', '.join(CASES)}")
    if plot:
        if "pooling" not in chosen:
            raise InvalidRequest("--plot draws the pooling case; add it to --cases")
        from moeserve.bench.service.plot import plot as draw

    device = "cuda" if torch.cuda.is_available() else "cpu"
    spec = parse_shape(shape).spec(
        Scheme(Format.FP8_BLOCK), layers or (48 if device == "cuda" else 2)
    )
    sizes, counts = _counts("--tokens", tokens), _counts("--frontends", frontends)
    plan = Plan(
        chosen, spec, connect, device, sizes, counts, fanout_shards, wire_shards, seconds, {}
    )
    rows = []
    for row in run(plan):
        rows.append(row)
        row = {key: _rounded(value) for key, value in row.items()}
        text = "  ".join(f"{key}={value}" for key, value in row.items()).removeprefix("case=")
        print(json.dumps(row) if as_json else text, flush=True)
    if plot:
        draw(rows, plot)


def _counts(option: str, text: str) -> list[int]:
    counts = [int(word) if word.strip().isdecimal() else 0 for word in text.split(",")]
    if min(counts) < 1:
        raise InvalidRequest(f"{option} {text!r} must be positive integers, joined by commas")
    return counts


def _rounded(value: Any) -> Any:
    if not isinstance(value, float):
        return value
    return round(value) if abs(value) >= 100 else round(value, 2)
