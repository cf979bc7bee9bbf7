"""Weights on a device, the scheduler and the executor."""
