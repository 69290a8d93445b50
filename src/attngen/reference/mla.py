"""`attngen.mla` in plain PyTorch."""

from attngen._families.mla.reference.attend import decode, schedule, sparse
from attngen._families.mla.reference.cache import append, load
from attngen._families.mla.reference.prefill import prefill

__all__ = ["append", "decode", "load", "prefill", "schedule", "sparse"]
