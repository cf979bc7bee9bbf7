"""`moeserve bench planner`."""

import json
from typing import Annotated

from typer import Option

from moeserve.cli.bench_rows import AsJson


def command(
    experts: Annotated[int, Option(min=1, max=4096, help="In each layer.")] = 128,
    layers: Annotated[int, Option(min=1, max=256)] = 48,
    shards: int = 8,
    copies: Annotated[int, Option(min=1)] = 1,
    spare: Annotated[float, Option(min=0, max=1024, help="Extra slots, as a fraction.")] = 0.1,
    skew: Annotated[float, Option(min=0, max=10, help="Zipf's exponent.")] = 1.0,
    as_json: AsJson = False,
) -> None:
    """Plan a placement and a rebalance under Zipf load."""
    from moeserve.bench.planner import run

    result = run(experts, layers, shards, copies, spare, skew)
    summary = (
        "Placed in {place_seconds:.2f} s and rebalanced in {rebalance_seconds:.2f} s. Busiest "
        "shard of the worst layer: {before:.2f}x the mean, then {after:.2f}x, where the slots "
        "allow no less than {least:.2f}x; {moved:.1%} moved."
    )
    print(json.dumps(result) if as_json else summary.format_map(result))
