"""The controller's side of one shard: it polls the actor, gives it its order and replaces it."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError

from moeserve.cluster.job import Job, Order, Report, as_error
from moeserve.cluster.runtime import in_touch
from moeserve.cluster.shard_actor import ShardActor
from moeserve.errors import Error, Unavailable
from moeserve.spec.capacity import Device

logger = logging.getLogger(__name__)

PREFIX = "shard-"
_CPUS = 0.01  # a token demand, which keeps shards off nodes started with `--num-cpus=0`
_BUSY_POLL_S = 0.05
_IDLE_POLL_S = 0.5
_RETRY_S = 10  # how long a shard that failed to load shows its error before it is restarted
_SLOW_PATIENCE = 10  # times `frozen_after`, for work that can be slow: a start, or one pass
_FALSE_STARTS = 3
_DRAIN_S = 10


class Member:
    def __init__(self, shard: int, job: Job, on_report: Callable[["Member"], None]) -> None:
        self.shard = shard
        self.job = job
        self.report: Report | None = None  # the last; see `down`
        self.device: Device | None = None  # the last known
        self.error: Error | None = None  # stays until the shard is well again
        self.down = False
        self.restarts = 0
        self.sharers = 1
        self.rate = 0.0  # tokens per second
        self._order: Order | None = None
        self._heard = 0.0
        self._false_starts = 0
        self._stuck_s = 0.0  # a hung kernel leaves the actor answering
        self._on_report = on_report
        self._wake = asyncio.Event()
        self._actor: Any = None
        self._task = asyncio.create_task(self._watch())

    @property
    def order(self) -> Order | None:
        return self._order

    @order.setter
    def order(self, order: Order) -> None:
        self._order = order
        self._wake.set()

    @property
    def address(self) -> str | None:
        return self.report.address if self.report and not self.down else None

    @property
    def settled(self) -> bool:
        """It serves exactly what it was last told to."""
        report, order = self.report, self._order
        return bool(self.address and report and order and report.done == order.id)

    @property
    def state(self) -> str:
        if self.down:
            return "restarting"
        if self.report is None:
            return "pending"
        if self.report.address:
            return "ready"
        if self.report.error:
            return "failed"
        return "loading" if self.report.taken else "starting"

    async def remove(self, drain: bool = False) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        if self._actor is None:
            return
        if drain and self.address:
            await asyncio.wait([_outcome(self._actor.drain.remote())], timeout=_DRAIN_S)
        await asyncio.to_thread(ray.kill, self._actor)

    async def _watch(self) -> None:
        failed_at = None
        while True:
            try:
                if self._actor is None:
                    await self._create()
                self._wake.clear()
                self._take(await self._poll())
                assert self.report
                failed_at = (failed_at or time.monotonic()) if self.report.error else None
                if failed_at and time.monotonic() - failed_at > _RETRY_S:
                    failed_at = None
                    await self._restart(f"it failed: {self.report.error}")
                elif self._stuck_s > self.job.settings.frozen_after * _SLOW_PATIENCE:
                    await self._restart("it has requests queued and finishes none")
            except (RayError, OSError, ValueError) as error:
                if isinstance(error, ActorDiedError):
                    self._actor = None  # Ray will not restart this one
                    if error.actor_init_failed:
                        self.error = as_error(error)
                self._lose(type(error).__name__)
            idle = self.settled or failed_at or self.down
            with suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_POLL_S if idle else _BUSY_POLL_S):
                    await self._wake.wait()

    async def _create(self) -> None:
        settings = self.job.settings
        options = ray.remote(ShardActor).options(
            name=f"{PREFIX}{self.shard}",
            namespace=self.job.namespace,
            get_if_exists=True,
            lifetime="detached",
            max_restarts=-1,
            scheduling_strategy="SPREAD",
            num_cpus=_CPUS,
            num_gpus=(settings.gpus_per_shard or 1) if settings.device == "cuda" else 0,
            resources={settings.shard_resource: 1} if settings.shard_resource else {},
        )
        home = ray.util.get_node_ip_address()
        creating = asyncio.ensure_future(asyncio.to_thread(options.remote, self.job, home))
        try:
            await asyncio.shield(creating)
        finally:  # even when cancelled, since `remove` must end the actor
            self._actor = await creating

    async def _poll(self) -> Report:
        taken = self.report.taken if self.report and not self.down else None
        order = self._order if self._order and self._order.id != taken else None
        answer = _outcome(self._actor.poll.remote(order, self.sharers))
        # Silence is counted in ticks, so that a pause of this process is not blamed on the shard.
        silent = 0
        while not (await asyncio.wait([answer], timeout=1))[0]:
            silent += 1
            patience = self.job.settings.frozen_after * (1 if self.address else _SLOW_PATIENCE)
            if silent >= patience and self.state != "pending":
                if await asyncio.to_thread(in_touch) and not answer.done():
                    await self._restart(f"it was silent for {silent} s")
                silent = 0
        if isinstance(result := answer.result(), Exception):
            raise result
        return result

    def _take(self, report: Report) -> None:
        now, last = time.monotonic(), self.report
        stuck_s, self._stuck_s = self._stuck_s, 0.0
        if last and last.life != report.life:
            self.restarts += 1
            self._false_starts = 0 if last.address else self._false_starts + 1
            if self._false_starts >= _FALSE_STARTS and not self.error:
                self.error = Unavailable(
                    f"its process died {self._false_starts} times while loading; "
                    "the node may be out of memory, and Ray's logs there say more"
                )
        elif last:
            tokens = report.stats.get("tokens", 0) - last.stats.get("tokens", 0)
            elapsed = now - self._heard
            self.rate += (tokens - self.rate * elapsed) / (elapsed + 1)  # over about a second
            if report.stats.get("queued") and report.stats["passes"] == last.stats.get("passes"):
                self._stuck_s = stuck_s + min(elapsed, 1)
        self.report, self.down, self._heard = report, False, now
        self.device = report.device or self.device
        self.error = report.error or (None if report.address else self.error)
        self._on_report(self)

    def _lose(self, reason: str) -> None:
        if not self.down:
            logger.warning("shard %d is down: %s", self.shard, reason)
            self.down, self.rate = True, 0.0
            self._on_report(self)

    async def _restart(self, reason: str) -> None:
        self._lose(reason)
        await asyncio.to_thread(ray.kill, self._actor, no_restart=False)


def _outcome(ref: Any) -> "asyncio.Future[Any]":
    """The call's result or its exception, as a value, so that nobody has to collect it."""

    async def wait() -> Any:
        try:
            return await ref
        except RayError as error:
            return error

    return asyncio.ensure_future(wait())
