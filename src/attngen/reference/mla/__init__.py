"""`attngen.mla` in plain PyTorch."""

from ._attend import decode, schedule, sparse
from ._cache import append, load
from ._prefill import prefill

__all__ = ["append", "decode", "load", "prefill", "schedule", "sparse"]
