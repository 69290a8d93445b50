"""Multi-head latent attention, as in DeepSeek's models: all heads attend one row of the cache a token."""

from attngen._families.mla.attend import decode, schedule, sparse
from attngen._families.mla.cache import append, load
from attngen._families.mla.prefill import prefill
from attngen._families.mla.ranges import Ranges

__all__ = ["Ranges", "append", "decode", "load", "prefill", "schedule", "sparse"]
