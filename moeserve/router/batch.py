"""A call's arguments, checked once and cut into chunks."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from moeserve.errors import InvalidRequest
from moeserve.spec.model import ModelSpec
from moeserve.spec.text import runs

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_INTEGERS = (torch.int32, torch.int64)


@dataclass(slots=True)
class Batch:
    """Not frozen, which would triple the cost of making one."""

    layer: int
    hidden: Tensor  # [T, H] contiguous, in the caller's dtype, on the caller's device
    ids: np.ndarray  # [T, top_k] int32 or int64, each from -1 to E - 1
    weights: np.ndarray  # [T, top_k] float32
    padded: bool  # some ids may be -1
    out: Tensor | None  # like `hidden`; made while the shards work, if the caller gave none

    def result(self) -> Tensor:
        if self.out is None:
            self.out = _empty_like(self.hidden)
        return self.out

    def deliver(self, total: Tensor) -> None:
        if self.out is None:
            self.out = total
        else:
            self.out.copy_(total)

    def chunks(self, tokens: int) -> Iterator["Batch"]:
        """Equal runs of at most `tokens` rows, whose results are views of this one's."""
        out, total = self.result(), len(self.ids)
        count = -(-total // tokens)
        for index in range(count):
            rows = slice(total * index // count, total * (index + 1) // count)
            parts = self.hidden[rows], self.ids[rows], self.weights[rows]
            yield Batch(self.layer, *parts, self.padded, out[rows])


def _empty_like(hidden: Tensor) -> Tensor:
    if hidden.is_cpu and hidden.nbytes >= 4 << 20:
        # numpy asks for huge pages, which spares thousands of page faults.
        memory = torch.from_numpy(np.empty((len(hidden), hidden[0].nbytes), np.uint8))
        return memory.view(hidden.dtype)
    return torch.empty_like(hidden)


def check(
    spec: ModelSpec, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor, out: Tensor | None
) -> Batch:
    """Everything that can be wrong with a call is found here, before any byte is sent."""
    if torch.jit.is_tracing():
        raise InvalidRequest("torch.jit.trace cannot record a call to the pool; use torch.compile")
    if type(layer) is not int and not isinstance(layer, np.integer):
        raise InvalidRequest(f"layer is {layer!r}; it must be an integer")
    if layer not in spec.layers:
        raise InvalidRequest(
            f"layer {layer} has no routed experts; the MoE layers are {runs(spec.layers)}"
        )
    tokens, width = _matrix("hidden", hidden, _FLOATS)
    rows, k = shape = _matrix("topk_ids", ids, _INTEGERS)
    if width != spec.hidden:
        raise InvalidRequest(f"hidden has shape {[tokens, width]}; expected [T, {spec.hidden}]")
    if rows != tokens or not 1 <= k <= spec.top_k:
        raise InvalidRequest(
            f"topk_ids has shape {[rows, k]}; expected [{tokens}, {spec.top_k}]: "
            "a row for each of hidden's, and at most top_k columns"
        )
    if _matrix("topk_weights", weights, _FLOATS) != shape:
        raise InvalidRequest(
            f"topk_weights has shape {list(weights.shape)}; expected {[rows, k]}, like topk_ids"
        )
    if hidden.requires_grad:
        hidden = hidden.detach()
    hidden = hidden.contiguous()
    if out is not None:
        _check_out(out, hidden)

    chosen = (ids if ids.is_cpu else ids.cpu()).numpy()
    if weights.requires_grad or not weights.is_cpu or weights.dtype is not torch.float32:
        weights = weights.detach().cpu().float()
    routing = weights.numpy()
    lowest = 0
    if tokens:  # numpy's min and max cost five times as much on a few values
        lowest, highest = chosen.item(chosen.argmin()), chosen.item(chosen.argmax())
        if lowest < -1 or highest >= spec.experts:
            raise InvalidRequest(
                f"topk_ids holds the expert id {lowest if lowest < -1 else highest}, which is out "
                f"of range; use 0 to {spec.experts - 1}, or -1 for no expert"
            )
    if k < spec.top_k:
        padding = ((0, 0), (0, spec.top_k - k))
        chosen, routing = np.pad(chosen, padding, constant_values=-1), np.pad(routing, padding)
        lowest = -1
    return Batch(int(layer), hidden, chosen, routing, lowest < 0, out)


def _matrix(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...]) -> torch.Size:
    # A subclass with operators of its own, such as a DTensor, has no memory to read.
    if (kind := type(tensor)) is not Tensor and not (
        issubclass(kind, Tensor) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    ):
        raise InvalidRequest(f"{name} is a {kind.__name__}; pass a torch.Tensor")
    if tensor.dtype not in dtypes:
        raise InvalidRequest(f"{name} has dtype {tensor.dtype}; use one of {list(dtypes)}")
    if len(shape := tensor.shape) != 2:
        raise InvalidRequest(f"{name} has shape {list(shape)}; it must have 2 dimensions")
    if tensor.is_meta or tensor.layout is not torch.strided:
        raise InvalidRequest(f"{name} must be a dense tensor that holds data")
    return shape


def _check_out(out: Tensor, hidden: Tensor) -> None:
    if (
        _matrix("out", out, (hidden.dtype,)) != hidden.shape
        or out.device != hidden.device
        or out.requires_grad
        or not out.is_contiguous()
    ):
        raise InvalidRequest(
            f"out must be contiguous, without a gradient, and like hidden: "
            f"{list(hidden.shape)} on {hidden.device}"
        )
    if abs(out.data_ptr() - hidden.data_ptr()) < hidden.nbytes:
        raise InvalidRequest("out overlaps hidden, which a retry needs intact; use another tensor")
