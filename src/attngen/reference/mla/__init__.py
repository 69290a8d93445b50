"""`attngen.mla` in plain PyTorch."""

from ._attend import decode, schedule, sparse
from ._cache import append, load

__all__ = ["append", "decode", "load", "schedule", "sparse"]
