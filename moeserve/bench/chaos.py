"""Mixed faults under load, with every reply checked."""

import multiprocessing
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil

from moeserve.bench.chaos_faults import FAULTS, Target
from moeserve.bench.chaos_traffic import Log, run_client, write_model
from moeserve.cluster.runtime import connected
from moeserve.errors import Unavailable

_SETTLE_S = 0.5  # after a recovery; calls that start in it still count against the fault
_SPAWN = multiprocessing.get_context("spawn")

Window = tuple[str, float, float]  # a fault's name, start and end


class Board:
    """Memory that the clients share with the run."""

    def __init__(self, clients: int) -> None:
        self.calls = _SPAWN.RawArray("q", clients)
        self.stop = _SPAWN.RawValue("b", 0)
        self.phase = _SPAWN.RawValue("q", 0)  # chooses the hot experts


def run(
    requests: int, faults: int, clients: int, rate: float, seed: int, say: Callable[[str], None]
) -> dict[str, Any]:
    """Ends when both counts are reached. `rate` caps the requests per second of all clients."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="moeserve-chaos-")))
        write_model(folder)
        stack.enter_context(connected(None))
        target = stack.enter_context(closing(Target(folder, seed)))
        target.wait_until_well()

        board, processes, pipes = Board(clients), [], []
        for number in range(clients):
            route = ("direct", "router")[number % 2]
            addresses = target.addresses[:1] if number % 4 >= 2 else target.addresses[1:]
            pipe, out = _SPAWN.Pipe(duplex=False)
            arguments = folder, number, addresses, route, clients / rate, board, out
            process = _SPAWN.Process(target=run_client, args=arguments, daemon=True)
            process.start()
            stack.callback(process.kill)
            out.close()
            processes.append(process)
            pipes.append(pipe)

        def wait_for_calls(total: float) -> None:
            while sum(board.calls) < total or not all(board.calls):
                if not all(process.is_alive() for process in processes):
                    raise Unavailable("a client process ended early")
                time.sleep(0.1)

        wait_for_calls(0)
        watched = {
            "router": [target.routers[0].pid],
            "shard": [target.status()["shards"][0]["pid"]],
            "clients": [process.pid for process in processes],
        }
        windows: list[Window] = []
        levels = []
        for number, fault in enumerate(islice(_schedule(seed), faults), 1):
            wait_for_calls(requests * number / (faults + 1))
            start = time.monotonic()
            fault(target)
            target.wait_until_well()
            time.sleep(_SETTLE_S)
            windows.append((fault.__name__.replace("_", " "), start, time.monotonic()))
            say(f"{number}/{faults} {windows[-1][0]}, {sum(board.calls):,} requests")
            board.phase.value += fault is Target.rebalance
            if number % len(FAULTS) == 0 and number < faults:
                levels.append(_levels(watched, sum(board.calls)))
        wait_for_calls(requests)
        levels.append(_levels(watched, sum(board.calls)))
        board.stop.value = 1
        return summarize([pipe.recv() for pipe in pipes], windows) | {"levels": levels}


def summarize(logs: list[Log], windows: list[Window]) -> dict[str, Any]:
    starts = np.concatenate([log.starts for log in logs])
    seconds = np.concatenate([log.seconds for log in logs])
    quiet, slowest = np.ones(len(starts), bool), defaultdict(list)
    for name, start, end in windows:
        during = (starts + seconds >= start) & (starts <= end)
        slowest[name].append(round(float(seconds[during].max(initial=0)) * 1e3, 1))
        quiet &= ~during
    failures = [failure for log in logs for failure in log.failures]
    calm = np.percentile(seconds[quiet] if quiet.any() else seconds, [50, 99, 100]) * 1e3
    return {
        "requests": len(starts),
        "clients": len(logs),
        "faults": len(windows),
        "wrong": sum(log.wrong for log in logs),
        "failed": len(failures),
        "failures": sorted(set(failures))[:10],
        "quiet_ms": dict(zip(("median", "p99", "max"), calm.round(1).tolist(), strict=True)),
        "slowest_ms": dict(sorted(slowest.items())),  # a figure for each time it happened
    }


def _schedule(seed: int) -> Iterator[Callable[[Target], None]]:
    """Rounds of every fault, each in another order."""
    shuffler = random.Random(seed)
    while True:
        yield from shuffler.sample(FAULTS, len(FAULTS))


def _levels(watched: dict[str, list[Any]], requests: int) -> dict[str, Any]:
    levels: dict[str, Any] = {"requests": requests}
    for name, pids in watched.items():
        processes = [psutil.Process(pid) for pid in pids]
        levels[name] = {
            "mib": round(max(process.memory_info().rss for process in processes) / 2**20, 1),
            "threads": max(process.num_threads() for process in processes),
            "files": max(process.num_fds() for process in processes),
        }
    return levels
