"""attngen's operations in plain PyTorch: what CPU tensors run on, and what kernels are checked against."""

from attngen._families.attention.reference.attend import (
    attention,
    attention_kv,
    attention_qkv,
    paged_attention,
)
from attngen._families.attention.reference.merge import merge
from attngen._families.attention.reference.sage_quantize import sage_quantize
from attngen._families.attention.reference.shared_prefixes import find_shared_prefixes
from attngen._families.cache.reference.append_kv import append_kv
from attngen._families.cache.reference.compact_kv import compact_kv
from attngen._families.cache.reference.move_kv import move_kv
from attngen._families.generation.reference.sample import sample, sampling_probabilities
from attngen._families.pooling.reference.compress_kv import compress_kv
from attngen.reference import buffers, indexer, linear, mla, rope

__all__ = [
    "append_kv",
    "attention",
    "attention_kv",
    "attention_qkv",
    "buffers",
    "compact_kv",
    "compress_kv",
    "find_shared_prefixes",
    "indexer",
    "linear",
    "merge",
    "mla",
    "move_kv",
    "paged_attention",
    "rope",
    "sage_quantize",
    "sample",
    "sampling_probabilities",
]
