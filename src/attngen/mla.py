"""Multi-head latent attention, as in DeepSeek's models: all heads attend one row of the cache a token."""

from attngen._families.mla.attend import decode, schedule, sparse
from attngen._families.mla.cache import append, load
from attngen._families.mla.prefill import prefill

__all__ = ["append", "decode", "load", "prefill", "schedule", "sparse"]
