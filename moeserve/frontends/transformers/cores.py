"""Taking turns on the cores with CPU shards of this machine."""

import ctypes
from collections.abc import Callable

import psutil
import torch
from torch import Tensor

from moeserve.errors import Error
from moeserve.frontends.transformers.experts import Forward
from moeserve.spec.memory import is_light
from moeserve.spec.model import ModelSpec
from moeserve.wire.address import is_loopback
from moeserve.wire.admin import AdminClient
from moeserve.wire.credentials import Credentials

_SOFT = 1  # omp_pause_soft: the threads end, and the next parallel operation starts new ones


def cpu_shards_here(address: str, token: str | None) -> int:
    try:
        with AdminClient(address, Credentials.from_env(token=token)) as admin:
            shards = admin.status()["shards"]
    except Error:  # such as through Ray Serve's proxy, which has no status
        return 0
    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    nodes = [shard["node"] for shard in shards if shard.get("device") == "cpu"]
    return sum(is_loopback(node) or node in own for node in nodes)


def yielding_cores(call: Forward, spec: ModelSpec, shards: int) -> Forward:
    """`call`, with this thread's OpenMP team ended first if `shards` local ones need its cores.

    An idle team spins for about 10 ms, which is longer than a shard needs the cores for a layer.
    One shard's light pass needs only the core that this thread leaves while it waits.
    """
    pause: Callable[[int], int] | None = getattr(
        ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None
    )
    if pause is None or not shards:
        return call

    def forward(layer: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if hidden.is_cpu and (shards > 1 or not is_light(spec, hidden.shape[0])):
            pause(_SOFT)
        return call(layer, hidden, ids, weights)

    return forward
