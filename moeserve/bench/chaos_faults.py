"""A pool behind three `moeserve serve` processes, and the things that are done to it."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import ray

from moeserve.client import AdminClient
from moeserve.cluster.runtime import LOOPBACK_ENVIRONMENT
from moeserve.errors import Error, Unavailable

SHARDS = 3
_FROZEN_AFTER_S = 5
_PAUSE_S = 2.0  # longer than a router waits for a shard, shorter than the controller does
_RECOVERY_S = 180


def is_well(status: dict[str, Any], without: int | None = None) -> bool:
    """The shards and the controller are ready, and the process `without` is none of them."""
    if not status["ready"] or status["change"]:
        return False
    parts = [*status["shards"], status["controller"]]
    return all(part["state"] == "ready" and part["pid"] != without for part in parts)


class Target:
    """Router 0 and shard 0 are never killed, so that a leak in them has time to show."""

    def __init__(self, folder: Path, seed: int) -> None:
        self._folder = folder
        self._random = random.Random(seed)
        children = psutil.Process().children(recursive=True)
        (self._gcs,) = (child.pid for child in children if child.name() == "gcs_server")
        self.addresses = [f"127.0.0.1:{free_port()}" for _ in range(3)]
        self.routers = [self._start_router(address) for address in self.addresses]
        self._admin = AdminClient(self.addresses[0], timeout=_RECOVERY_S)
        self._turn = 0

    def close(self) -> None:
        self._admin.close()
        for router in self.routers:
            router.terminate()
        for router in self.routers:
            router.wait()

    def status(self) -> dict[str, Any]:
        return self._admin.status()

    def wait_until_well(self, without: int | None = None) -> None:
        def well(address: str) -> bool:
            with AdminClient(address, timeout=10) as admin:
                return is_well(admin.status(), without)

        self._wait(lambda: all(map(well, self.addresses)))

    def kill_shard(self) -> None:
        self._end(self._random.choice(self.status()["shards"][1:])["pid"], signal.SIGKILL)

    def freeze_shard(self) -> None:
        self._end(self._random.choice(self.status()["shards"][1:])["pid"], signal.SIGSTOP)

    def pause_shard(self) -> None:
        self._pause(self._random.choice(self.status()["shards"])["pid"])

    def kill_controller(self) -> None:
        self._end(self.status()["controller"]["pid"], signal.SIGKILL)

    def pause_head(self) -> None:
        self._pause(self._gcs)

    def kill_router(self) -> None:
        self._replace_router(signal.SIGKILL)

    def drain_router(self) -> None:
        self._replace_router(signal.SIGTERM)

    def scale(self) -> None:
        self._admin.scale(SHARDS + (len(self.status()["shards"]) == SHARDS))

    def abort_scale(self) -> None:
        """Kill the controller while it adds a shard."""
        status = self.status()
        count = len(status["shards"])
        with ThreadPoolExecutor(1) as thread:
            scaling = thread.submit(self._admin.scale, count + 1)
            self._wait(lambda: any(shard["pid"] for shard in self.status()["shards"][count:]))
            self._end(status["controller"]["pid"], signal.SIGKILL)
            with suppress(Error):
                scaling.result()
        self._admin.scale(count)  # a retry by the caller may have added it after all

    def rebalance(self) -> None:
        self._admin.rebalance()

    def _end(self, pid: int, how: signal.Signals) -> None:
        os.kill(pid, how)
        self.wait_until_well(without=pid)

    def _pause(self, pid: int) -> None:
        os.kill(pid, signal.SIGSTOP)
        try:
            time.sleep(_PAUSE_S)
        finally:
            os.kill(pid, signal.SIGCONT)

    def _replace_router(self, how: signal.Signals) -> None:
        """Routers 1 and 2 take turns, since their clients move to whichever is left."""
        index, self._turn = 1 + self._turn % 2, self._turn + 1
        self.routers[index].send_signal(how)
        self.routers[index].wait()
        self.routers[index] = self._start_router(self.addresses[index])

    def _start_router(self, address: str) -> "subprocess.Popen[bytes]":
        options = {
            "ray-address": ray.get_runtime_context().gcs_address,
            "name": "chaos",
            "device": "cpu",
            "shards": SHARDS,
            "copies": 2,
            "frozen-after": _FROZEN_AFTER_S,
            "port": address.rpartition(":")[2],
        }
        flags = (f"--{name}={value}" for name, value in options.items())
        with (self._folder / "routers.log").open("ab") as log:
            command = [sys.executable, "-m", "moeserve", "serve", str(self._folder), *flags]
            return subprocess.Popen(
                command, env=os.environ | LOOPBACK_ENVIRONMENT, stdout=log, stderr=log
            )

    def _wait(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _RECOVERY_S
        while time.monotonic() < deadline and all(r.poll() is None for r in self.routers):
            with suppress(Error):
                if condition():
                    return
            time.sleep(0.2)
        log = (self._folder / "routers.log").read_text()[-2000:]
        raise Unavailable(f"the pool did not recover; its routers' log ends:\n{log}")


FAULTS = (
    Target.kill_shard,
    Target.freeze_shard,
    Target.pause_shard,
    Target.kill_controller,
    Target.pause_head,
    Target.kill_router,
    Target.drain_router,
    Target.scale,
    Target.abort_scale,
    Target.rebalance,
)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
