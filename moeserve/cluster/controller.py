"""The actor that starts, watches and moves a pool's shards. No token passes through it."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import ray
from ray.actor import exit_actor
from ray.exceptions import RayError

from moeserve.cluster.fleet import Fleet
from moeserve.cluster.job import Job, View, as_error
from moeserve.cluster.member import Member
from moeserve.errors import Error, InvalidRequest, Unavailable
from moeserve.spec.capacity import check_processes
from moeserve.spec.settings import check_shard_count

logger = logging.getLogger(__name__)

WATCH_S = 1.0  # the longest that `watch` holds a call
_RETRY_S = 5.0
_ROLL_CALL_S = 3.0  # for the keepers of an adopted pool to find their new controller


class Controller:
    """An async actor."""

    def __init__(self, job: Job) -> None:
        self._fleet = Fleet(job)
        self._adopted = asyncio.Event()
        self._change: str | None = None
        self._error: Error | None = None  # why the settings' shard count is not reached
        self._keepers: set[str] = set()
        self._roll_call_ends = 0.0
        self._work: set[asyncio.Task[Any]] = set()
        self._supervisor: asyncio.Task[None] | None = None

    async def keep(self, keeper: str, job: Job | None) -> None:
        """A keeper's heartbeat. Its first brings the settings, which replace earlier ones."""
        self._keepers.add(keeper)
        self._supervisor = self._supervisor or asyncio.create_task(self._supervise())
        if job:
            await self._adopted.wait()
            await self._fleet.configure(job)

    async def release(self, keeper: str) -> None:
        """The last keeper to leave ends the shards, and then this actor.

        If another vanished without leaving, they end when they have lingered instead.
        """
        self._keepers.discard(keeper)
        await asyncio.sleep(self._roll_call_ends - time.monotonic())
        if self._keepers:
            return
        if tasks := [task for task in (self._supervisor, *self._work) if task]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        await self._fleet.disband()
        exit_actor()

    async def watch(self, version: str | None) -> View | None:
        """The view as soon as it differs from `version`; None if it does not for a while."""
        if self._version() in (version, None):
            with suppress(TimeoutError):
                async with asyncio.timeout(WATCH_S):
                    await self._fleet.changed.wait()
        return None if self._version() == version else self._fleet.view

    async def scale(self, shards: int) -> dict[str, Any]:
        fleet, settings = self._fleet, self._fleet.job.settings
        check_shard_count(shards, settings.tp, settings.copies)
        await self._check_started()
        if settings.device == "cpu" and not settings.shard_resource and shards > len(fleet.members):
            cluster = await asyncio.to_thread(ray.cluster_resources)
            check_processes(shards, cluster["memory"], "the Ray cluster's memory")
        async with self._changing(f"scaling to {shards} shards"):
            moved = await fleet.resize(shards) if shards != len(fleet.members) else 0
            await self._meet_settings()
        return {"shards": shards, "moved": moved}

    async def rebalance(self) -> dict[str, float]:
        await self._check_started()
        async with self._changing("rebalancing"):
            return await self._fleet.rebalance()

    async def problem(self) -> Error | None:
        """What stands between the pool and its settings."""
        for member in self._fleet.members.values():
            if member.error:
                return type(member.error)(f"shard {member.shard}: {member.error}")
        return self._error

    async def status(self) -> dict[str, Any]:
        await self._adopted.wait()
        fleet, settings = self._fleet, self._fleet.job.settings
        problem = await self.problem()
        shards = [self._describe(member) for _, member in sorted(fleet.members.items())]
        return {
            "ready": bool(fleet.placement.shards)
            and all(m.address for m in fleet.members.values()),
            "model": fleet.job.checkpoint.files.model,
            "fingerprint": fleet.job.fingerprint,
            "format": str(fleet.spec.format),
            "pool": fleet.job.namespace,
            "tp": settings.tp,
            "copies": settings.copies,
            "controller": {"pid": os.getpid(), "state": "ready"},
            "change": self._change,
            "error": problem and str(problem),
            "shards": shards,
        }

    def _describe(self, member: Member) -> dict[str, Any]:
        report, device, order = member.report, member.device, member.order
        return {
            **(report.stats if report else {}),
            "id": member.shard,
            "state": member.state,
            "pid": report and report.pid,
            "node": device and device.node,
            "machine": device and device.machine,
            "device": device and device.name,
            "address": member.address,
            "restarts": member.restarts,
            "progress": report and report.progress,
            "rows": order and [order.rows.start, order.rows.stop],
            "slots": order and sum(order.slots.values()),
            "experts": {str(n): list(ids) for n, ids in order.experts.items()} if order else {},
            "tokens_per_second": round(member.rate, 1),
        }

    async def _supervise(self) -> None:
        fleet = self._fleet
        while not self._adopted.is_set():
            with suppress(RayError, OSError):  # Ray's head is away
                await fleet.adopt()
                self._adopted.set()
        if fleet.members:
            self._roll_call_ends = time.monotonic() + _ROLL_CALL_S
        balanced = time.monotonic()
        while True:
            settings = fleet.job.settings
            try:
                if self._change:
                    pass
                elif fleet.asked != settings.shards:
                    await self._resize_to_settings()
                elif fleet.strayed:
                    async with self._changing("separating copies"):
                        await fleet.separate()
                elif time.monotonic() - balanced > (settings.rebalance_every or float("inf")):
                    balanced = time.monotonic()
                    await self.rebalance()
            except Exception as error:
                logger.warning("%s", error, exc_info=not isinstance(error, Error))
                await asyncio.sleep(_RETRY_S)
            await asyncio.sleep(0.1)

    async def _resize_to_settings(self) -> None:
        fleet, shards = self._fleet, self._fleet.job.settings.shards
        try:
            async with self._changing(f"scaling to {shards} shards" if fleet.asked else "starting"):
                if shards != len(fleet.members):
                    await fleet.resize(shards)
                await self._meet_settings(shards)
        except Exception as error:
            self._error = as_error(error)
            raise

    async def _meet_settings(self, shards: int | None = None) -> None:
        """Note that the settings' count needs no more work: it was reached, or overruled."""
        self._fleet.asked, self._error = shards or self._fleet.job.settings.shards, None
        await self._fleet.save()

    @asynccontextmanager
    async def _changing(self, change: str) -> AsyncIterator[None]:
        if self._change:
            raise InvalidRequest(f"the pool is busy {self._change}; try again when that is done")
        task = asyncio.current_task()
        assert task
        self._change = change
        self._work.add(task)
        try:
            yield
        finally:
            self._change = None
            self._work.discard(task)

    async def _check_started(self) -> None:
        await self._adopted.wait()
        if not self._fleet.placement.shards:
            raise Unavailable("the pool is still starting")

    def _version(self) -> str | None:
        return self._fleet.view.version if self._fleet.view else None
