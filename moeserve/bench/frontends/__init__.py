"""Whole models with the pool, beside the same frontends without it."""
