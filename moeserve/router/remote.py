"""The gRPC route, as a client takes it."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, sleep
from typing import Any

import grpc
import torch

from moeserve.errors import Error, Unavailable
from moeserve.router.batch import Batch
from moeserve.router.call import Call, Chunker
from moeserve.v1 import experts_pb2 as pb
from moeserve.wire import tensors
from moeserve.wire.routers import Routers
from moeserve.wire.status import error_of

CHUNK_BYTES = 1 << 20  # Python's gRPC slows sharply past this
_IDLE_STREAMS = 16
_GRACE = 0.15  # seconds past a deadline, for the router's own error, which names the cause
_WATCH = 0.05  # seconds between looks at the streams that are in use


class _Stream:
    def __init__(self, channel: grpc.Channel, metadata: Any) -> None:
        self.requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        rpc = channel.stream_stream("/moeserve.v1.Experts/ForwardStream")
        self.responses = rpc(iter(self.requests.get, None), metadata=metadata)

    def close(self) -> None:
        self.requests.put(None)
        self.responses.cancel()


def _close_all(streams: deque[_Stream]) -> None:
    with suppress(IndexError):
        while True:
            streams.pop().close()


class Relay:
    """The gRPC route. Each call borrows an open stream."""

    def __init__(self, routers: Routers, fingerprint: str) -> None:
        self._routers, self._fingerprint = routers, fingerprint
        self._idle: list[deque[_Stream]] = [deque() for _ in routers.addresses]
        self._in_use: dict[_Stream, Call] = {}
        self._chunker = Chunker()
        self._closed = False
        # A read on a stream has no timeout of its own, so a thread cancels the overdue ones.
        self._active = threading.Event()
        threading.Thread(target=self._watch, name="moeserve-deadlines", daemon=True).start()

    def run(self, batch: Batch, call: Call, retrying: Callable[..., None]) -> None:
        if len(batch.ids):
            tokens = max(CHUNK_BYTES // (batch.hidden.nbytes // len(batch.ids)), 1)
            self._chunker.run(batch, tokens, call, lambda *args: retrying(self._run_chunk, *args))

    def close(self) -> None:
        self._closed = True
        self._active.set()
        self._chunker.close()
        for streams in self._idle:
            _close_all(streams)

    def _run_chunk(self, batch: Batch, call: Call) -> None:
        request = pb.ForwardRequest(
            layer=batch.layer, fingerprint=self._fingerprint, caller=call.caller
        )
        hidden, ids, weights = batch.hidden, batch.ids, batch.weights
        live = None
        if batch.padded and not (used := ids.max(1) >= 0).all():
            live = torch.from_numpy(used.nonzero()[0]).to(hidden.device)
            hidden, ids, weights = hidden[live], ids[used], weights[used]
        fields = [
            *tensors.encode(hidden, request.HIDDEN_FIELD_NUMBER),
            *tensors.encode(ids, request.TOPK_IDS_FIELD_NUMBER),
            *tensors.encode(weights, request.TOPK_WEIGHTS_FIELD_NUMBER),
        ]
        data = self._routers.on_any(lambda index: self._exchange(index, request, fields, call))
        opening = tensors.opening(hidden, pb.ForwardResponse.OUTPUT_FIELD_NUMBER)
        if not data.startswith(opening):
            raise Error(f"the router did not answer with {hidden.dtype} {list(hidden.shape)}")
        in_place = live is None and hidden.is_cpu
        output = batch.result() if in_place else torch.empty_like(hidden, device="cpu")
        tensors.flat(output)[:] = memoryview(data)[len(opening) : len(opening) + hidden.nbytes]
        if live is not None:
            batch.result().zero_().index_copy_(0, live, output.to(hidden.device))
        elif not in_place:
            batch.deliver(output.to(hidden.device))

    def _exchange(
        self, index: int, request: pb.ForwardRequest, fields: list[bytes | memoryview], call: Call
    ) -> bytes:
        doing = f"waiting for the router at {self._routers.addresses[index]}"
        request.timeout_ms = int(min(call.left(doing) * 1000 + 1, 0xFFFFFFFF))
        idle = self._idle[index]
        try:
            stream = idle.pop()
        except IndexError:
            stream = _Stream(self._routers.channels[index], self._routers.metadata)
        self._in_use[stream] = call
        if not self._active.is_set():
            self._active.set()
        keep = False
        try:
            stream.requests.put(b"".join([request.SerializeToString(), *fields]))
            data: bytes = next(stream.responses)
            keep = len(idle) < _IDLE_STREAMS and not self._closed
            return data
        except StopIteration:
            raise Unavailable(f"the stream ended while {doing}") from None
        except grpc.RpcError as failure:
            if failure.code() is grpc.StatusCode.CANCELLED:
                call.left(doing)
            if type(error_of(failure, "")) is Unavailable:
                _close_all(idle)  # they may lead to the same lost router, and would fail one by one
            raise
        finally:
            del self._in_use[stream]
            if keep:
                idle.append(stream)
            else:
                stream.close()

    def _watch(self) -> None:
        while not self._closed:
            if not self._in_use:
                self._active.clear()
                if not self._in_use and not self._closed:  # a call may have just begun
                    self._active.wait()
            sleep(_WATCH)
            for stream, call in self._in_use.copy().items():
                if monotonic() > call.deadline + _GRACE or (call.wanted and not call.wanted()):
                    stream.responses.cancel()
