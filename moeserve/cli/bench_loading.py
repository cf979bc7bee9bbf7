"""`moeserve bench loading`."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from typer import Argument, Option

from moeserve.cli.bench_rows import AsJson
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
    start: Annotated[
        bool, Option("--start", help="Time a whole service's start; random files are sparse.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Time loading beside a plain read of the same files (Linux only)."""
    from moeserve.bench import loading, starting
    from moeserve.bench.checkpoints import parse_format, write_checkpoint
    from moeserve.bench.shapes import parse_shape
    from moeserve.checkpoint.source import Checkpoint

    stored, device = parse_format(format), "cuda" if cuda else "cpu"
    with TemporaryDirectory(prefix="moeserve-") as folder:
        if model is None:
            write_checkpoint(Path(folder), parse_shape(shape), layers, stored, sparse=start)
        checkpoint = Checkpoint.open(model or folder, quant=quant)
        if not start:
            result = loading.measure(checkpoint, shards, tp, device, cold, repeats)
            print(json.dumps(result) if as_json else _loading_text(result))
            return
        settings = {"quant": quant, "shards": shards, "tp": tp, "device": device}
        for row in starting.measure(checkpoint.download(), cold, model=model or folder, **settings):
            print(json.dumps(row) if as_json else _starting_text(row), flush=True)


def _loading_text(result: dict[str, Any]) -> str:
    lines = [f"{size(result['bytes'])} in {result['tensors']:,} tensors of {result['format']}"]
    for stage in ("plain", "read", "load"):
        seconds = result[f"{stage}_seconds"]
        rate, ratio = result["bytes"] / max(seconds, 1e-3) / 1e9, result.get(f"{stage}_ratio", 1)
        lines.append(f"{stage:<6}{seconds:8.2f} s {rate:7.2f} GB/s {ratio:6.0%}")
    peak = f"{result['peak_layers']} layers of a shard's share; {result['staying_layers']} stay"
    return "\n".join([*lines, f"peak host memory beyond the weights: {peak}"])


def _starting_text(row: dict[str, Any]) -> str:
    ready = row["ready_seconds"]
    stages = ", ".join(f"{stage} at {seconds} s" for stage, seconds in row["began_at"].items())
    return (
        f"{row['kernel_cache']} kernel cache: ready in {ready} s, which is "
        f"{ready - row['plain_seconds']:.1f} s beyond reading the files ({stages})"
    )
