"""`moeserve bench chaos`."""

import json
import sys
from statistics import median
from typing import Annotated, Any

from typer import Exit, Option

from moeserve.cli.bench_rows import AsJson


def command(
    requests: Annotated[int, Option(min=1, help="At least this many.")] = 200_000,
    faults: Annotated[int, Option(min=0, help="Ten kinds, in shuffled rounds.")] = 50,
    clients: Annotated[int, Option(min=1, max=64, help="Processes; half go direct.")] = 8,
    rate: Annotated[float, Option(min=1, help="Requests per second, of all clients.")] = 400,
    seed: Annotated[int, Option(help="Chooses the order of faults, and their victims.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Kill, freeze and move parts of a local CPU pool under load, and check every reply."""
    from moeserve.bench.chaos import run

    result = run(requests, faults, clients, rate, seed, lambda line: print(line, file=sys.stderr))
    if as_json:
        print(json.dumps(result))
    else:
        _show(result)
    if result["wrong"] or result["failed"]:
        raise Exit(1)


def _show(result: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table

    stalls = Table("fault", "times", "slowest call, median ms", "worst ms", box=None)
    for name, times in result["slowest_ms"].items():
        stalls.add_row(name, str(len(times)), f"{median(times):.0f}", f"{max(times):.0f}")
    parts = ("router", "shard", "clients")
    levels = Table("requests", *(f"{part} MiB/threads/files" for part in parts), box=None)
    for level in result["levels"]:
        cells = ("{mib}/{threads}/{files}".format_map(level[part]) for part in parts)
        levels.add_row(f"{level['requests']:,}", *cells)
    Console().print(stalls, "", levels, "")
    print("Between faults: median {median} ms, p99 {p99}, max {max}".format_map(result["quiet_ms"]))
    print(
        "{requests:,} requests from {clients} clients, {faults} faults: "
        "{wrong} wrong, {failed} failed".format_map(result),
        *result["failures"],
        sep="\n",
    )
