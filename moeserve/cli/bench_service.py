"""`moeserve bench service`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from moeserve.cli.bench_rows import AsJson, parse_cases, parse_counts, print_row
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
    vllm: Annotated[str, Option(help="Time vLLM's layer too: triton, deep_gemm or both.")] = "",
    plot: Annotated[Path | None, Option(help="Draw pooling here; needs matplotlib.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time the data path and pooling, on random weights or against a running service."""
    import torch

    from moeserve.bench.peer import BACKENDS
    from moeserve.bench.service.run import Plan, run
    from moeserve.spec.scheme import Format

    chosen = parse_cases(cases, CASES)
    if plot:
        if "pooling" not in chosen:
            raise InvalidRequest("--plot draws the pooling case; add it to --cases")
        from moeserve.bench.service.plot import plot as draw

    device = "cuda" if torch.cuda.is_available() else "cpu"
    backends = vllm.split(",") if vllm else []
    if backends and (connect or device == "cpu" or set(backends) - {*BACKENDS[Format.FP8_BLOCK]}):
        raise InvalidRequest(
            "--vllm takes triton or deep_gemm, needs a GPU, and excludes --connect"
        )
    plan = Plan(
        cases=chosen,
        shape=shape,
        layers=layers or (48 if device == "cuda" else 2),
        connect=connect,
        device=device,
        tokens=parse_counts("--tokens", tokens),
        frontends=parse_counts("--frontends", frontends),
        fanout_shards=fanout_shards,
        wire_shards=wire_shards,
        seconds=seconds,
        backends=backends,
    )
    rows = []
    for row in run(plan):
        rows.append(row)
        print_row(row, as_json)
    if plot:
        draw(rows, plot)
