"""`moeserve bench kernels` and `moeserve bench operators`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

from moeserve.cli.bench_rows import AsJson, parse_counts, print_row
from moeserve.errors import InvalidRequest
from moeserve.spec.scheme import Format, Scheme


def command(
    shape: Annotated[list[str] | None, Option(help="A name or E,k,H,I; may be repeated.")] = None,
    format: Annotated[list[Format] | None, Option(help="May be repeated.")] = None,
    tokens: Annotated[str | None, Option(help="Batch sizes, joined by commas.")] = None,
    weight_only: Annotated[bool, Option("--weight-only", help="Keep 16-bit activations.")] = False,
    ue8m0: Annotated[bool, Option("--ue8m0", help="Make block scales powers of two.")] = False,
    skew: Annotated[float, Option(min=0, max=10, help="Routing's Zipf exponent.")] = 0.0,
    shards: Annotated[int, Option(min=1, help="Hold one shard's part of the experts.")] = 1,
    peer: Annotated[str, Option(help="vLLM's backend; all, where installed; or none.")] = "all",
    plot: Annotated[Path | None, Option(help="Draw a GPU's results; needs matplotlib.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time one expert layer on random weights, beside the hardware's floor and vLLM."""
    import torch

    from moeserve.bench.kernels import run
    from moeserve.bench.peer import BACKENDS
    from moeserve.bench.shapes import SHAPES, parse_shape

    gpu = torch.cuda.is_available()
    shapes = shape or (list(SHAPES)[:4] if gpu else ["granite-1b"])
    counts = parse_counts("--tokens", tokens or ("1,8,32,128,512,2048,8192" if gpu else "1,32,512"))
    for name in shapes:
        parse_shape(name)
    if plot and not gpu:
        raise InvalidRequest("--plot draws times against a GPU's floor, and there is no GPU")
    if plot:
        from moeserve.bench.kernels_plot import plot as draw

    rows = []
    for kind in format or [Format.FP8_BLOCK, Format.MXFP8]:
        comparable = gpu and not weight_only and shards == 1 and find_spec("vllm")
        backends = BACKENDS.get(kind, ()) if comparable else ()
        if peer not in ("all", "none", *backends):
            choices = ", ".join(("all", "none", *backends))
            raise InvalidRequest(f"--peer {peer} cannot run {kind} here; use one of {choices}")
        chosen = [backend for backend in backends if peer in ("all", backend)]
        scheme = Scheme(kind, not weight_only and kind is not Format.BF16, ue8m0)
        for name in shapes:
            for row in run(name, scheme, counts, skew, chosen, shards):
                rows.append(row)
                print_row(row, as_json)
    if plot:
        draw(rows, plot)


def operators(
    tokens: Annotated[str, Option(help="Batch sizes, joined by commas.")] = "1,128,1024,4096,16384",
    inputs: Annotated[int, Option(min=16)] = 4096,
    outputs: Annotated[int, Option(min=16)] = 4096,
    as_json: AsJson = False,
) -> None:
    """Time QuantFP8 against the memory's rate, and QuantLinear against cuBLAS."""
    import torch

    counts = parse_counts("--tokens", tokens)
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 9):
        raise InvalidRequest("this benchmark needs a GPU with FP8 tensor cores")
    if inputs % 16 or outputs % 16:
        raise InvalidRequest(f"cuBLAS needs multiples of 16, not {inputs} and {outputs}")
    from moeserve.bench.operators import time_linear, time_quantizing

    device = torch.device("cuda:0")
    for row in time_quantizing(max(counts), inputs, device):
        print_row(row, as_json)
    for row in time_linear(counts, outputs, inputs, device):
        print_row(row, as_json)
