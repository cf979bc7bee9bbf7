"""A process that runs functions on request, and keeps what they start."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from typing import Any, Self, TypeVar

import torch

T = TypeVar("T")

# Forked from one process that has imported torch, a worker starts in milliseconds.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["moeserve.bench.service.pool", "moeserve.client"])


def _begin() -> None:
    def follow_parent() -> None:
        assert parent is not None
        parent.join()
        os._exit(1)

    parent = multiprocessing.parent_process()
    threading.Thread(target=follow_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)  # as in vLLM's workers and in Ray's actors


class Worker:
    def __init__(self) -> None:
        self._executor = ProcessPoolExecutor(1, _CONTEXT, _begin)
        self.pid = self.run(os.getpid)

    def start(self, function: Callable[..., T], *args: Any) -> Future[T]:
        return self._executor.submit(function, *args)

    def run(self, function: Callable[..., T], *args: Any) -> T:
        return self.start(function, *args).result()

    def close(self) -> None:
        if self.pid:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self.pid = 0
        self._executor.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
