"""Progress bars for a service that is starting."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

_STAGES = {"start": "Start shards", "download": "Download", "load": "Load", "warm": "Warm up"}


def fractions(status: dict[str, Any]) -> dict[str, float]:
    """How much of each stage is done, over all shards."""
    shards, stages = status["shards"], list(_STAGES)
    done = dict.fromkeys(stages, 0.0)
    for shard in shards:
        if shard["state"] == "ready":
            position = float(len(stages))
        elif shard["progress"]:
            stage, count, total = shard["progress"]
            position = stages.index(stage) + count / max(total, 1)
        else:
            position = float(shard["device"] is not None)
        for index, stage in enumerate(stages):
            done[stage] += min(1, max(0, position - index))
    return {stage: total / max(len(shards), 1) for stage, total in done.items()}


@contextmanager
def starting() -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields `serve`'s `progress` callback. A log file gets one line per finished stage."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
    bars = Progress(*columns, TimeElapsedColumn(), console=console)
    tasks: dict[str, Any] = {}
    finished = set()

    def show(status: dict[str, Any]) -> None:
        # Not before the first status: until then the hub's own download bars have the screen.
        if console.is_terminal and not tasks:
            bars.start()
        for stage, fraction in fractions(status).items():
            if stage not in tasks:
                tasks[stage] = bars.add_task(_STAGES[stage], total=1)
            bars.update(tasks[stage], completed=fraction)
            if fraction < 1:
                break
            if not console.is_terminal and stage not in finished:
                finished.add(stage)
                console.print(f"{_STAGES[stage]}: done")

    try:
        yield show
    finally:
        if bars.live.is_started:
            bars.stop()
