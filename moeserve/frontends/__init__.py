"""Attention frontends: transformers and vLLM."""
