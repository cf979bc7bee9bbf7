"""Adds up the shards' partial sums."""

import numpy as np
import torch
from torch import Tensor

from moeserve.router.dispatch import Dispatch


def grouping(dispatch: Dispatch, tokens: int, stride: int = 0) -> tuple[Tensor, Tensor]:
    """The dispatch's rows in the order of their tokens, and where each token's run starts.

    With a `stride`, a part's rows begin at its shard's seat times that.
    """
    parts = dispatch.parts
    if dispatch.tokens is None:
        firsts = [part.target.seat * stride if stride else part.start for part in parts]
        order = np.add.outer(np.arange(tokens), firsts).ravel()
        starts = np.arange(0, dispatch.rows, len(parts))
    else:
        order = dispatch.tokens.argsort(kind="stable")
        starts = dispatch.tokens.take(order).searchsorted(np.arange(tokens))
        if stride:
            shifts = np.array([part.target.seat * stride - part.start for part in parts])
            order += shifts.repeat([part.stop - part.start for part in parts]).take(order)
    return torch.from_numpy(order), torch.from_numpy(starts)


def combine(partials: Tensor, order: Tensor, starts: Tensor, dtype: torch.dtype) -> Tensor:
    """Each token's rows of the bf16 `partials`, summed in fp32 in a fixed order, then rounded."""
    if dtype is torch.bfloat16:
        return torch.embedding_bag(partials, order, starts)[0]
    # embedding_bag accumulates in fp32, but rounds to its input's dtype.
    rows, places = partials[order].float(), torch.arange(len(order), device=order.device)
    return torch.embedding_bag(rows, places, starts)[0].to(dtype)
