"""Benchmarks. Not a public API."""
