"""Triton kernels for memory-bound glue."""
