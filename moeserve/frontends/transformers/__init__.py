"""A transformers model whose routed experts run in the pool."""

from moeserve.frontends.transformers.model import load_model

__all__ = ["load_model"]
