"""Quantization and the expert arithmetic, in torch and in Triton."""
