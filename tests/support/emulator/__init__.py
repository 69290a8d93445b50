"""Runs a built library's kernels on the CPU, from their CUDA source. docs/testing.md describes it."""
