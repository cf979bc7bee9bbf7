"""`moeserve status`."""

import json
import time
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from moeserve.errors import DeadlineExceeded, Unavailable
from moeserve.spec.settings import Settings
from moeserve.spec.text import runs

if TYPE_CHECKING:
    from rich.console import RenderableType

_WATCH_S = 1.0
_UNCOVERED_LINES = 4
_BAR = 8  # characters, for the busiest shard
_COLOURS = {"ready": "green", "failed": "red", "restarting": "red"}


def command(
    address: Annotated[
        str, Argument(metavar="HOST:PORT", envvar="MOESERVE_ADDRESS", help="A router.")
    ] = f"{Settings.host}:{Settings.port}",
    as_json: Annotated[bool, Option("--json", help="Print JSON, a line per update.")] = False,
    watch: Annotated[bool, Option("--watch", help="Update each second until Ctrl-C.")] = False,
    timeout: Annotated[float, Option(min=0.001, help="Seconds to wait for an answer.")] = 10.0,
) -> None:
    """Show a service's shards, placement and load."""
    from rich.console import Console
    from rich.live import Live

    from moeserve.wire.admin import AdminClient

    console = Console()
    with AdminClient(address, timeout=timeout) as admin:
        status = admin.status()
        live = Live(console=console, auto_refresh=False)
        in_place = watch and not as_json and console.is_terminal
        with suppress(KeyboardInterrupt), live if in_place else nullcontext():
            while True:
                if as_json:
                    print(json.dumps(status), flush=True)
                elif in_place:
                    live.update(render(status), refresh=True)
                else:
                    console.print(render(status))
                if not watch:
                    return
                time.sleep(_WATCH_S)
                try:
                    status = admin.status()
                except (Unavailable, DeadlineExceeded) as error:
                    status = {"ready": False, "shards": [], "error": str(error)}


def render(status: dict[str, Any]) -> "RenderableType":
    """Names and errors are wrapped in `Text`, so that brackets in them are not read as markup."""
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    title = Text("ready", "bold green") if status["ready"] else Text("not ready", "bold red")
    if "model" in status:
        about = "  {model}  {format}, tp {tp}, copies {copies}".format_map(status)
        title = Text.assemble(title, about)
    shards = status["shards"]
    busiest = max((shard["tokens_per_second"] for shard in shards), default=0)
    headings = "shard", "state", "node", "device", "pid", "rows", "experts", "tokens/s", "load"
    table = Table(*headings, box=None, pad_edge=False)
    for shard in shards:
        held, rate = sum(map(len, shard["experts"].values())), shard["tokens_per_second"]
        cells = (
            shard["node"],
            shard["device"],
            shard["pid"],
            shard["rows"] and f"{shard['rows'][0]}-{shard['rows'][1] - 1}",
            shard["slots"] and f"{held}/{shard['slots']}",
            f"{rate:,.0f}",
        )
        table.add_row(
            str(shard["id"]),
            Text(_state(shard), _COLOURS.get(shard["state"], "yellow")),
            *(Text(str(cell or "-")) for cell in cells),
            "#" * round(_BAR * rate / max(busiest, 1)),
        )
    return Group(title, *([table] if shards else []), *map(Text, _notes(status)))


def _state(shard: dict[str, Any]) -> str:
    if shard["state"] == "loading" and shard["progress"]:
        return "{} {}/{}".format(*shard["progress"])
    return shard["state"]


def _notes(status: dict[str, Any]) -> Iterable[str]:
    layers: dict[str, list[int]] = {}  # by the experts that they lack
    for layer, experts in (status.get("uncovered") or {}).items():
        layers.setdefault(runs(experts), []).append(int(layer))
    groups = list(layers.items())
    for experts, numbers in groups[:_UNCOVERED_LINES]:
        noun = "layers" if len(numbers) > 1 else "layer"
        yield f"uncovered in {noun} {runs(sorted(numbers))}: experts {experts}"
    if rest := sum(len(numbers) for _, numbers in groups[_UNCOVERED_LINES:]):
        yield f"and in {rest} more layers"
    if restarted := [
        f"shard {s['id']} x{s['restarts']}" for s in status["shards"] if s["restarts"]
    ]:
        yield f"restarts: {', '.join(restarted)}"
    if status.get("controller", {}).get("state") == "unreachable":
        yield "the controller is unreachable; this is the last that was heard from it"
    if status.get("change"):
        yield status["change"]
    if status.get("error"):
        yield f"error: {status['error']}"
