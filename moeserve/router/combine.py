"""Adds up the shards' partial sums."""

import numpy as np
import torch
from torch import Tensor

from moeserve.router.dispatch import Dispatch


def grouping(dispatch: Dispatch, tokens: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The dispatch's rows in the order of their tokens, and where each token's run starts."""
    if dispatch.tokens is None:
        order = np.arange(dispatch.rows).reshape(-1, tokens).T.ravel()
        starts = np.arange(0, dispatch.rows, len(dispatch.parts))
    else:
        order = dispatch.tokens.argsort(kind="stable")
        starts = dispatch.tokens.take(order).searchsorted(np.arange(tokens))
    return torch.from_numpy(order).to(device), torch.from_numpy(starts).to(device)


def combine(partials: Tensor, order: Tensor, starts: Tensor, dtype: torch.dtype) -> Tensor:
    """Each token's rows of the bf16 `partials`, summed in fp32 in a fixed order, then rounded."""
    # embedding_bag accumulates in fp32, but rounds to its input's dtype.
    rows = partials if dtype is torch.bfloat16 else partials.float()
    total = torch.embedding_bag(rows, order, starts)[0]
    return total if total.dtype is dtype else total.to(dtype)
