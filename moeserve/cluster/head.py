"""The process that runs an embedded Ray, as the leader of a session of its own.

It prints a JSON line with Ray's address, or with why Ray did not start. If its parent dies, which
closes its standard input, it kills the whole session. Ray is not started in the service's own
process because it forks, and a fork beside gRPC's threads can crash the child.
"""

import json
import logging
import os
import signal
import sys
import threading
from contextlib import AbstractContextManager, suppress
from typing import Any
from unittest import mock

import psutil
import ray
from ray._private.node import Node

OBJECT_STORE_BYTES = 80 << 20  # about Ray's minimum: only control messages pass through it
_NO_IDLE_WORKERS = {"enable_worker_prestart": False, "prestart_worker_first_driver": False}


def without_api_server() -> AbstractContextManager[object]:
    """Start a head without its dashboard process.

    Even with the dashboard and usage reports off, Ray runs that process, which then asks the cloud
    providers' metadata addresses where it is. No option stops that.
    """
    return mock.patch.object(Node, "start_api_server", lambda *_, **__: None)


def is_running(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def kill_session(leader: int) -> None:
    """All but the caller. `ray.shutdown` would not wait for workers, nor end a frozen one."""
    found = True
    while found:
        found = False
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if pid != os.getpid() and os.getsid(pid) == leader and is_running(pid):
                    found = True
                    os.kill(pid, signal.SIGKILL)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    kill_session(os.getpid())
    os.killpg(0, signal.SIGKILL)


def _start(options: dict[str, Any]) -> dict[str, str]:
    try:
        with without_api_server():
            ray.init(
                "local",
                include_dashboard=False,
                object_store_memory=OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
                log_to_driver=False,
                _system_config=_NO_IDLE_WORKERS,
                **options,
            )
    except Exception as error:
        return {"error": str(error)}
    return {"address": ray.get_runtime_context().gcs_address}


if __name__ == "__main__":
    assert os.getsid(0) == os.getpid()
    waiting = threading.Thread(target=_end_with_parent, daemon=True)
    waiting.start()
    print(json.dumps(_start(json.loads(sys.argv[1]))), flush=True)
    waiting.join()
