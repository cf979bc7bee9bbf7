"""The service as a Ray Serve application: routers are its replicas, and an actor keeps the pool."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import ray
from ray import serve
from ray.serve.config import DeploymentActorConfig

from moeserve.cluster.devices import with_device
from moeserve.cluster.job import Job, open_checkpoint
from moeserve.cluster.keeper import Keeper
from moeserve.cluster.replica import POOL, Replica
from moeserve.errors import Error, InvalidRequest
from moeserve.spec.settings import Settings

# Beside Serve's own controller. On a worker it would keep an autoscaler from removing that node.
_ON_THE_HEAD = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}


def build(args: Mapping[str, Any]) -> serve.Application:
    """`args` are the fields of `Settings`. A `user_config` overrides `shards`, and does so live."""
    settings = Settings.parse(args)
    if settings.ray_address:
        raise InvalidRequest("ray_address has no use here; give the address to `serve` itself")
    # Settled here, once, so that whatever starts again later joins the same pool.
    checkpoint = open_checkpoint(settings)
    if ray.is_initialized():
        settings = with_device(settings)
    pinned = replace(settings, model=checkpoint.files.model, revision=checkpoint.files.commit)
    pool = DeploymentActorConfig(
        name=POOL,
        actor_class=ray.remote(Pool),
        init_args=(asdict(pinned), checkpoint.fingerprint),  # Serve's API shows them as JSON
        actor_options=_ON_THE_HEAD,
    )
    routers = serve.deployment(
        Replica,
        name="Router",
        deployment_actors=[pool],
        user_config={"shards": settings.shards},
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=64,
        graceful_shutdown_timeout_s=45,  # longer than a router takes to drain
        logging_config={"enable_access_log": False},
    )
    return routers.bind(settings)


class Pool:
    """Serve keeps one alive for as long as the application exists. Routers tell it its size."""

    def __init__(self, fields: dict[str, Any], fingerprint: str) -> None:
        name = fields["name"] or serve.get_deployment_actor_context().app_name
        settings = with_device(Settings.parse(fields | {"name": name}))
        self._job = Job(settings, open_checkpoint(settings), fingerprint)
        self._keeper: Keeper | None = None

    def start(self, shards: int) -> None:
        """Does nothing if the pool has started, whatever its size."""
        if self._keeper is None:
            settings = replace(self._job.settings, shards=shards)
            self._keeper = Keeper(replace(self._job, settings=settings))

    def resize(self, shards: int) -> str:
        """Returns the pool's namespace, without waiting for the shards."""
        self.start(shards)
        assert self._keeper
        self._keeper.resize(shards)
        return self._keeper.namespace()

    def problem(self) -> Error | None:
        return self._keeper.problem() if self._keeper else None

    def close(self) -> None:
        if self._keeper:
            self._keeper.close()
