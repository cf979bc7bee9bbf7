"""One call to a running Ray Serve application, by each way in."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from ray import serve
from torch import Tensor

from moeserve.bench.shapes import random_batch
from moeserve.client import Client
from moeserve.cluster.runtime import connected
from moeserve.kernels.reference import relative_error
from moeserve.wire.credentials import Credentials


def measure(
    address: str,
    ray_address: str,
    application: str,
    proxy: str | None,
    sizes: Sequence[int],
    repeats: int,
) -> Iterator[dict[str, Any]]:
    """The ways take turns, so that a busy machine slows them alike."""
    with ExitStack() as stack:
        direct = stack.enter_context(Client(address, route="direct"))
        routed = stack.enter_context(Client(address, route="router"))
        stack.enter_context(connected(ray_address))
        handle = serve.get_app_handle(application)
        ways: dict[str, Callable[..., Tensor]] = {
            "direct": direct.forward,
            "router": routed.forward,
            "handle": lambda *call: handle.forward.remote(*call).result(timeout_s=60),
        }
        if proxy:
            plaintext = Credentials(token=Credentials.from_env().token)
            ways["proxy"] = stack.enter_context(
                Client(proxy, route="router", credentials=plaintext)
            ).forward

        for tokens in sizes:
            call = min(direct.spec.layers), *random_batch(direct.spec, tokens)
            answers = {way: forward(*call) for way, forward in ways.items()}
            seconds: dict[str, list[float]] = {way: [] for way in ways}
            for _ in range(repeats):
                for way, forward in ways.items():
                    start = time.perf_counter()
                    forward(*call)
                    seconds[way].append(time.perf_counter() - start)
            for way in ways:
                yield {
                    "way": way,
                    "tokens": tokens,
                    "us": round(statistics.median(seconds[way]) * 1e6),
                    "error": float(relative_error(answers[way], answers["direct"])),
                }
