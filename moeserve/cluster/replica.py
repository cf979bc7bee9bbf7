"""A router as a Ray Serve replica. Besides its own port, it answers handles and Serve's proxy."""

import asyncio
import fcntl
import logging
import os
import tempfile
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.grpc_util import RayServegRPCContext
from ray.serve.schema import ApplicationStatus
from torch import Tensor

from moeserve.cluster.job import credentials_for
from moeserve.cluster.link import call
from moeserve.cluster.service import Router
from moeserve.errors import Error, InvalidRequest, Unavailable
from moeserve.spec.settings import Settings
from moeserve.v1 import experts_pb2 as pb
from moeserve.wire.status import code_of

logger = logging.getLogger("ray.serve")

POOL = "pool"  # the deployment-scoped actor
_REMIND_S = 2.0
_POLL_S = 0.2
_POOL_S = 60.0


class Replica:
    """It has no health check: a restart cannot help a router whose shards are reloading."""

    def __init__(self, settings: Settings) -> None:
        self._cleanup = ExitStack()
        self._stopped = threading.Event()
        self._started = False
        self._settings = settings
        self._application = serve.get_replica_context().app_name
        if settings.port:
            self._cleanup.enter_context(claim(settings.port, self._application))
        self._router = Router(settings, credentials_for(settings), share_port=True)
        self._cleanup.callback(self._router.stop)

    async def reconfigure(self, config: Mapping[str, Any]) -> None:
        """Serve calls this before the replica counts as running, and when `user_config` changes.

        Only the first call waits for shards, since Serve sends a replica nothing meanwhile.
        """
        try:
            self._settings = _configured(self._settings, config)
        except InvalidRequest as error:
            if not self._started:
                raise
            # Serve would answer an exception by stopping a router that works.
            self._router.link.refusal = f"user_config was refused: {error}"
            logger.error(self._router.link.refusal)
            return
        self._router.link.refusal = None
        namespace = await asyncio.to_thread(_tell_pool, "resize", self._settings.shards)
        if not self._started:
            self._router.follow(namespace)
            threading.Thread(target=self._remind, name="remind", daemon=True).start()
            await asyncio.to_thread(self._wait_until_ready)
            self._started = True
            logger.info("Serving %s at %s", self._settings.model, self._router.service.address)

    async def forward(
        self,
        layer: int,
        hidden: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        timeout: float = 30.0,
    ) -> Tensor:
        """`Client.forward`, for a deployment handle."""
        forward = self._router.service.router.forward
        return await asyncio.to_thread(forward, layer, hidden, topk_ids, topk_weights, timeout)

    async def Forward(
        self, request: pb.ForwardRequest, grpc_context: RayServegRPCContext
    ) -> pb.ForwardResponse:
        return await self._answer(self._router.service.forward, request, grpc_context)

    async def ForwardStream(
        self, requests: AsyncIterator[pb.ForwardRequest], grpc_context: RayServegRPCContext
    ) -> AsyncIterator[pb.ForwardResponse]:
        async for request in requests:
            yield await self.Forward(request, grpc_context)

    async def Describe(
        self, request: pb.DescribeRequest, grpc_context: RayServegRPCContext
    ) -> pb.DescribeResponse:
        return await self._answer(self._router.service.describe, request, grpc_context)

    def __del__(self) -> None:
        """Serve's signal to drain."""
        if self._stopped.is_set():
            return
        self._stopped.set()
        self._cleanup.close()
        # Otherwise the shards would hold their GPUs until they notice, after `linger` seconds.
        application = serve.status().applications.get(self._application)
        if application and application.status == ApplicationStatus.DELETING:
            _tell_pool("close")

    async def _answer(
        self, method: Callable[[Any], Any], request: Any, context: RayServegRPCContext
    ) -> Any:
        try:
            self._router.service.authenticate(context.invocation_metadata())
            return await asyncio.to_thread(method, request)
        except Error as error:
            context.set_code(code_of(error))
            context.set_details(str(error))
            raise

    def _wait_until_ready(self) -> None:
        """Until every copy serves: KubeRay moves traffic to a new pool once its replicas run."""
        logged = None
        while not self._stopped.wait(_POLL_S):
            status, covered = self._router.link.status(), self._router.service.ready
            if covered and status["ready"]:
                return
            if not covered and status.get("error") not in (None, logged):
                # Shards try again after a failed download or read, but settings do not mend.
                if isinstance(problem := _tell_pool("problem"), InvalidRequest):
                    raise problem
                logger.error("still waiting: %s", logged := status["error"])

    def _remind(self) -> None:
        """Serve replaces the pool's actor if it dies, and the new one does not know its size."""
        while not self._stopped.wait(_REMIND_S):
            with suppress(Unavailable, RayError, OSError, ValueError):
                _tell_pool("start", self._settings.shards)


def _configured(settings: Settings, config: Any) -> Settings:
    if not isinstance(config, Mapping) or set(config) != {"shards"}:
        raise InvalidRequest(
            f"user_config is {config!r}; it takes only shards, and other settings go in args"
        )
    return replace(settings, shards=config["shards"])


def _tell_pool(method: str, *args: Any) -> Any:
    return call(serve.get_deployment_actor(POOL), method, *args, timeout=_POOL_S)


def claim(port: int, application: str) -> IO[str]:
    """Replicas on one machine share the port. The kernel would let any other application in too."""
    name = f"moeserve-{os.getuid()}-{port}.lock"
    file = Path(tempfile.gettempdir(), name).open("a+")  # noqa: SIM115 - open means claimed
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        file.truncate(0)
        file.write(application)
        file.flush()
    fcntl.flock(file, fcntl.LOCK_SH)
    file.seek(0)
    if (owner := file.read()) != application:
        file.close()
        raise InvalidRequest(
            f"port {port} is in use by the application {owner}; choose another port"
        )
    return file
