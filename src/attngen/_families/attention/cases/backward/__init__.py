"""Checks the kernels of the backward pass against float64 autograd."""

from attngen._families.attention.cases.backward.sampling import verify

__all__ = ["verify"]
