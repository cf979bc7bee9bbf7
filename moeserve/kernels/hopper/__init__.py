"""The grouped FP8 GEMM for Hopper, in Gluon."""
