"""`moeserve bench ray-serve`."""

import json
from typing import Annotated

from typer import Argument, Option

from moeserve.cli.bench_rows import AsJson


def command(
    address: Annotated[str, Argument(help="HOST:PORT of the routers.")],
    ray_address: Annotated[str, Option(help="The Ray cluster, for the handle.")] = "auto",
    application: Annotated[str, Option(help="The application's name.")] = "moeserve",
    proxy: Annotated[str | None, Option(help="HOST:PORT of Serve's gRPC proxy, if on.")] = None,
    tokens: Annotated[list[int], Option(min=1, help="A batch size; may be repeated.")] = [1, 256],  # noqa: B006
    repeats: Annotated[int, Option(min=1, help="The median of these counts.")] = 200,
    as_json: AsJson = False,
) -> None:
    """Time a running Ray Serve application by each way in: direct, router, handle and proxy."""
    from moeserve.bench.ray_serve import measure

    line = "{way:<7}{tokens:>6} tokens {us:>9,} µs   differs from direct by {error:.4f}"
    for result in measure(address, ray_address, application, proxy, tokens, repeats):
        print(json.dumps(result) if as_json else line.format(**result), flush=True)
