"""What a call carries besides its tensors, and running a large one as overlapping chunks."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext
from dataclasses import dataclass
from time import monotonic

import torch

from moeserve.errors import DeadlineExceeded
from moeserve.router.batch import Batch
from moeserve.wire.status import Cancelled

CHUNKS_IN_FLIGHT = 4


@dataclass(slots=True)
class Call:
    deadline: float  # on the monotonic clock
    caller: int = 0  # the frontend, for the shards' schedulers
    wanted: Callable[[], bool] | None = None  # False once nobody waits for the result
    spin: bool = False  # its thread has nothing else to do, and may poll for a quick answer

    def left(self, doing: str) -> float:
        """The seconds that remain. Raises if there are none."""
        if self.wanted and not self.wanted():
            raise Cancelled(f"the call was cancelled while {doing}")
        if (seconds := self.deadline - monotonic()) <= 0:
            raise DeadlineExceeded(f"the timeout passed while {doing}")
        return seconds


class Chunker:
    """Each chunk is a call of its own, so the wire, copies and kernels overlap across them."""

    def __init__(self) -> None:
        self._helpers = ThreadPoolExecutor(4 * CHUNKS_IN_FLIGHT, "moeserve-chunk")

    def run(
        self, batch: Batch, tokens: int, call: Call, one: Callable[[Batch, Call], None]
    ) -> None:
        if len(batch.ids) <= tokens:
            one(batch, call)
            return
        chunks = list(batch.chunks(tokens))
        remaining = iter(chunks)  # shared; taking from a list's iterator is atomic
        errors: list[BaseException] = []
        wanted = call.wanted or (lambda: True)
        shared = Call(call.deadline, call.caller, lambda: not errors and wanted())
        device = batch.hidden.device
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

        def work() -> None:
            try:
                # Inference mode is per thread, and only within it can its tensors be written.
                with torch.inference_mode(), torch.cuda.stream(stream) if stream else nullcontext():
                    for chunk in remaining:
                        shared.left("sending a large batch")
                        one(chunk, shared)
            except BaseException as error:
                errors.append(error)

        try:
            helpers = [self._helpers.submit(work) for _ in chunks[1:CHUNKS_IN_FLIGHT]]
        except RuntimeError:
            raise Cancelled("the call was cancelled by closing") from None
        work()  # the caller takes part, so a call moves on even when every helper is busy
        running = [helper for helper in helpers if not helper.cancel()]
        try:
            wait(running)
        except BaseException as interrupt:  # once this returns, nothing may write to the result
            errors.insert(0, interrupt)
            wait(running)
        if errors:
            raise errors[0]

    def close(self) -> None:
        self._helpers.shutdown(wait=False)
