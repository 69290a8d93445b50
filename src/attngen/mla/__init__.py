"""Multi-head latent attention, as in DeepSeek's models: all heads attend one row of the cache a token."""

from attngen.mla._attend import decode, schedule, sparse
from attngen.mla._cache import append, load
from attngen.mla._prefill import prefill

__all__ = ["append", "decode", "load", "prefill", "schedule", "sparse"]
