"""`moeserve bench vllm`."""

import json
from importlib.util import find_spec
from typing import Annotated, Any

from typer import Option

from moeserve.cli.bench_rows import AsJson, parse_counts, print_row
from moeserve.errors import InvalidRequest


def command(
    shape: Annotated[str, Option(help="The experts': a name, or E,k,H,I.")] = "qwen3-30b",
    layers: Annotated[int, Option(min=1, help="Of the random model.")] = 48,
    format: Annotated[str, Option(help="fp8-block, mxfp8 or bf16.")] = "fp8-block",
    vocabulary: Annotated[int, Option(min=2, help="Of the random model.")] = 151936,
    batches: Annotated[str, Option(help="Batch sizes to decode.")] = "1,32,128",
    steps: Annotated[int, Option(min=1, help="Decoding steps in each round.")] = 32,
    prefill: Annotated[int, Option(min=1, help="The long prompt's tokens.")] = 4096,
    engine: Annotated[str, Option(help="JSON: more options for both engines.")] = "{}",
    as_json: AsJson = False,
) -> None:
    """Time a random Qwen3 model in vLLM with the pool, beside stock vLLM."""
    sizes, options = parse_counts("--batches", batches), _parse_object("--engine", engine)
    if not find_spec("vllm"):
        raise ModuleNotFoundError(name="vllm")
    from moeserve.bench.checkpoints import parse_format
    from moeserve.bench.shapes import parse_shape
    from moeserve.bench.vllm.steps import Plan, run

    model = parse_shape(shape), layers, parse_format(format), vocabulary
    for row in run(Plan(*model, sizes, steps, prefill, options)):
        print_row(row, as_json)


def _parse_object(option: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise InvalidRequest(f"{option} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequest(f"{option} must be a JSON object")
    return value
