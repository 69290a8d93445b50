"""Rotary position embeddings: tables for `append_kv`'s `rope`, and the rotation on its own."""

from attngen._families.cache.rope_tables import dynamic, linear, llama3, longrope, plain, proportional, yarn
from attngen._families.cache.rotate import rotate

__all__ = ["dynamic", "linear", "llama3", "longrope", "plain", "proportional", "rotate", "yarn"]
