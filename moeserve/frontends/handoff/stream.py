"""The GPU's side of the hand-off."""

from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from moeserve.errors import InvalidRequest, Unavailable
from moeserve.frontends.handoff import kernels
from moeserve.frontends.handoff.mailbox import REPLY, REQUEST, Capacity
from moeserve.frontends.handoff.relay import Relay
from moeserve.frontends.target import Target


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise Unavailable(f"the CUDA driver refused the hand-off to the pool: {result[0].name}")
    return result[-1]


class StreamExchange:
    """Calls the pool in stream order, one call at a time. Neither half blocks the host."""

    def __init__(self, target: Target, capacity: Capacity) -> None:
        self.relay = Relay(target, capacity)
        self._capacity, self._mailbox = capacity, self.relay.mailbox
        torch.cuda.synchronize()  # makes the device's context current for the driver calls
        host = self._mailbox.control.data_ptr()
        flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
        _checked(driver.cuMemHostRegister(host, self._mailbox.size, flags))
        words = int(_checked(driver.cuMemHostGetDevicePointer(host, 0)))
        self._request, self._reply = words + 4 * REQUEST, words + 4 * REPLY

    def send(
        self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor, padding: Tensor | None
    ) -> None:
        if self.relay.failure:
            raise Unavailable(self.relay.failure)
        room = self._capacity
        if len(hidden) > room.tokens or (hidden.shape[1], ids.shape[1]) != (
            room.hidden,
            room.top_k,
        ):
            raise InvalidRequest(
                f"hidden {list(hidden.shape)} and ids {list(ids.shape)} do not fit {room}"
            )
        kernels.post(self._mailbox, layer, hidden, ids, weights, padding)
        stream = torch.cuda.current_stream().cuda_stream
        _checked(driver.cuStreamWriteValue32(stream, self._request, 1, 0))

    def receive(self, out: Tensor) -> None:
        stream = torch.cuda.current_stream().cuda_stream
        at_least = int(driver.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_GEQ)
        _checked(driver.cuStreamWaitValue64(stream, self._reply, 1, at_least))
        kernels.collect(self._mailbox, out)

    def close(self) -> None:
        torch.cuda.synchronize()
        self.relay.close()
        _checked(driver.cuMemHostUnregister(self._mailbox.control.data_ptr()))
