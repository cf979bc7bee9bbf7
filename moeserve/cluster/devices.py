"""The devices that shards ask Ray for, and what is said when it has too few."""

import math
from dataclasses import replace

import ray

from moeserve.cluster.runtime import will_embed
from moeserve.errors import InvalidRequest
from moeserve.spec.settings import Settings


def with_device(settings: Settings) -> Settings:
    """Settle `auto`. An embedded Ray cannot grow, so what it lacks is refused at once."""
    gpus = ray.cluster_resources().get("GPU", 0)
    if settings.device == "auto":
        settings = replace(settings, device="cuda" if gpus else "cpu")
    if settings.device == "cpu" and settings.gpus_per_shard:
        raise InvalidRequest("--gpus-per-shard needs GPUs, and the shards would run on the CPU")
    if will_embed(settings.ray_address):
        if settings.device == "cuda" and gpus and not settings.gpus_per_shard:
            # Rounded down, since Ray counts in ten-thousandths and three thirds must fit.
            share = math.floor(1000 / math.ceil(settings.shards / gpus)) / 1000
            settings = replace(settings, gpus_per_shard=share)
        fitting = gpus * (1.0001 // (settings.gpus_per_shard or 1))
        if settings.shard_resource or (settings.device == "cuda" and settings.shards > fitting):
            raise unplaceable(settings)
    return settings


def unplaceable(settings: Settings, waiting: int = 0) -> InvalidRequest:
    each = {"GPU": settings.gpus_per_shard or 1} if settings.device == "cuda" else {}
    each |= {settings.shard_resource: 1} if settings.shard_resource else {}
    total, free = ray.cluster_resources(), ray.available_resources()
    needs = (
        " and ".join(f"{amount:g} {name}" for name, amount in each.items()) or "a node with CPUs"
    )
    has = " and ".join(
        f"{total.get(name, 0):g} {name} ({free.get(name, 0):g} free)" for name in each or ["CPU"]
    )
    waited = f"{waiting} had no place after {settings.placement_timeout:g} s; " if waiting else ""
    return InvalidRequest(
        f"cannot place {settings.shards} shard(s) that need {needs} each: {waited}"
        f"the Ray cluster has {has}; add nodes, or lower --shards or --gpus-per-shard"
    )
