"""A shared pool of FP8 and MXFP8 experts for Mixture-of-Experts models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from moeserve.errors import (
    CheckpointError,
    DeadlineExceeded,
    Error,
    InvalidRequest,
    Unauthenticated,
    Unavailable,
)

if TYPE_CHECKING:
    from moeserve.client import Client
    from moeserve.cluster.service import serve
    from moeserve.kernels.linear import QuantLinear
    from moeserve.kernels.quant import QuantFP8

__all__ = [
    "CheckpointError",
    "Client",
    "DeadlineExceeded",
    "Error",
    "InvalidRequest",
    "QuantFP8",
    "QuantLinear",
    "Unauthenticated",
    "Unavailable",
    "serve",
]

# Loaded on first use, so that `import moeserve` imports neither torch nor Ray.
_LAZY = {
    "Client": "moeserve.client",
    "QuantFP8": "moeserve.kernels.quant",
    "QuantLinear": "moeserve.kernels.linear",
    "serve": "moeserve.cluster.service",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'moeserve' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
