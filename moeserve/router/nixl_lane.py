"""A lane whose rows stay on the device. Only headers, ids and weights cross its sockets."""

import select
from time import monotonic, sleep

import torch
from torch import Tensor

from moeserve.router.batch import Batch
from moeserve.router.call import Call
from moeserve.router.dispatch import Dispatch, Part
from moeserve.router.lane import Failures, GiveUp, Lane
from moeserve.router.link import Dialer, Link
from moeserve.router.payload import Buffer, DevicePayload, Seats
from moeserve.wire.nixl import Nixl, ReadFailed

_NO_ROWS = memoryview(b"")
_READ_TIMEOUT = 3.0  # seconds; a read shows no progress, so slow cannot be told from frozen


class NixlPayload(DevicePayload):
    def __init__(self, batch: Batch, dispatch: Dispatch, nixl: Nixl, fp8: bool) -> None:
        self._nixl, self.row_bytes = nixl, batch.hidden.shape[1] * 2
        self._size = (dispatch.rows + max(dispatch.rows, len(batch.ids))) * self.row_bytes
        self.region = nixl.take(self._size)  # the results, then the outgoing rows
        try:
            super().__init__(batch, dispatch, Buffer(), fp8)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._settle()
        self._nixl.free(self.region, self._size)

    def _located(self, rows: slice) -> int:
        return self._staged[rows].data_ptr()

    def _landing(self, part: Part) -> memoryview:
        return _NO_ROWS

    def _stage(self, rows: Tensor, buffer: Buffer) -> None:
        results = self._dispatch.rows * self.row_bytes
        memory = self._nixl.arena.memory[self.region :]
        self._partials = memory[:results].view(torch.bfloat16).view(self._dispatch.rows, -1)
        self._staged = memory[results : results + rows.numel()].view(rows.shape).copy_(rows)
        self._settle()

    def _settle(self) -> None:
        """NIXL knows nothing of streams."""
        if self._nixl.arena.memory.is_cuda:
            torch.cuda.current_stream(self._nixl.arena.memory.device).synchronize()


class NixlLane(Lane):
    def __init__(
        self, dialer: Dialer, frozen_after: float, give_up: GiveUp, seats: Seats, nixl: Nixl
    ) -> None:
        super().__init__(dialer, frozen_after, give_up, seats)
        self._nixl = nixl

    def run(self, batch: Batch, dispatch: Dispatch, fp8: bool, call: Call) -> Failures:
        payload = NixlPayload(batch, dispatch, self._nixl, fp8)
        links = [self._links[part.target.seat] for part in dispatch.parts]
        released = False
        try:
            failures = (
                self._exchange(batch, dispatch, payload, call)
                or self._read(links, dispatch, payload, call)
                or self._release(links, batch, call)
            )
            if not failures:
                released = True
                payload.finish()
            return failures
        finally:
            payload.close()
            if not released:  # closing is the other way to let a shard free its result
                for link in links:
                    self._drop(link)

    def _wait(self, poll: "select.poll", seconds: float) -> list[tuple[int, int]]:
        self._nixl.drive()
        return poll.poll(0)

    def _read(
        self, links: list[Link], dispatch: Dispatch, payload: NixlPayload, call: Call
    ) -> Failures:
        nixl, region, row = self._nixl, payload.region, payload.row_bytes
        targets = {link.peer: link.target for link in links}
        for link, part in zip(links, dispatch.parts, strict=True):
            assert link.peer is not None
            start, size = region + part.start * row, (part.stop - part.start) * row
            try:
                nixl.read(link.peer, link.address, region, start, size)
            except ConnectionError as error:
                return {link.target: error}
        deadline = monotonic() + _READ_TIMEOUT
        try:
            while peers := nixl.pending(region):
                call.left("reading results through NIXL")
                if monotonic() > deadline:
                    return {targets[peer]: TimeoutError("a read stalled") for peer in peers}
                sleep(0)
        except ReadFailed as error:
            return {targets[error.peer]: error}
        return {}

    def _release(self, links: list[Link], batch: Batch, call: Call) -> Failures:
        """A shard's OK also proves that it kept its result intact until now."""
        for link in links:
            try:
                link.release()
            except OSError as error:
                return {link.target: error}
        return self._collect(links, [_NO_ROWS] * len(links), batch, call, {})
