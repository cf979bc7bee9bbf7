"""`moeserve bench loading`."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Argument, Option

from moeserve.errors import InvalidRequest
from moeserve.spec.text import size


def command(
    model: Annotated[str | None, Argument(help="By default, a random checkpoint.")] = None,
    shape: Annotated[str, Option(help="The random one's: a name, or E,k,H,I.")] = "qwen3-30b",
    layers: Annotated[int, Option(min=1, help="The random one's layers.")] = 4,
    format: Annotated[
        str, Option(help="The random one's: fp8-block, mxfp8 or bf16.")
    ] = "fp8-block",
    quant: Annotated[str, Option(help="As for serve.")] = "auto",
    shards: Annotated[int, Option(min=1, help="Processes that load at once.")] = 2,
    tp: Annotated[int, Option(min=1, help="Slices of each expert.")] = 1,
    cuda: Annotated[bool, Option("--cuda", help="Load onto the GPU.")] = False,
    cold: Annotated[bool, Option("--cold/--warm", help="From disk, or the page cache.")] = True,
    repeats: Annotated[int, Option(min=1, help="The best of these counts.")] = 3,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time loading beside a plain read of the same files (Linux only)."""
    from moeserve.bench import loading
    from moeserve.bench.shapes import parse_shape
    from moeserve.checkpoint.source import Checkpoint
    from moeserve.spec.scheme import Format

    if format not in loading.DECLARATIONS:
        raise InvalidRequest(f"--format {format} must be one of {', '.join(loading.DECLARATIONS)}")
    with TemporaryDirectory(prefix="moeserve-") as folder:
        if model is None:
            loading.write_checkpoint(Path(folder), parse_shape(shape), layers, Format(format))
        checkpoint = Checkpoint.open(model or folder, quant=quant)
        result = loading.measure(checkpoint, shards, tp, "cuda" if cuda else "cpu", cold, repeats)
    if as_json:
        print(json.dumps(result))
        return
    print(f"{size(result['bytes'])} in {result['tensors']:,} tensors of {result['format']}")
    for stage in ("plain", "read", "load"):
        seconds = result[f"{stage}_seconds"]
        rate, ratio = result["bytes"] / max(seconds, 1e-3) / 1e9, result.get(f"{stage}_ratio", 1)
        print(f"{stage:<6}{seconds:8.2f} s {rate:7.2f} GB/s {ratio:6.0%}")
    print(
        f"peak host memory beyond what is kept: {result['peak_layers']} layers of a shard's share"
    )
