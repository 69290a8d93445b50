"""attngen's operations in plain PyTorch: what CPU tensors run on, and what kernels are checked against."""

from . import buffers, indexer, mla, rope
from ._append_kv import append_kv
from ._attention import attention, attention_kv, attention_qkv, paged_attention
from ._compact_kv import compact_kv
from ._merge import merge
from ._move_kv import move_kv
from ._sage_quantize import sage_quantize
from ._sample import sample, sampling_probabilities

__all__ = [
    "append_kv",
    "attention",
    "attention_kv",
    "attention_qkv",
    "buffers",
    "compact_kv",
    "indexer",
    "merge",
    "mla",
    "move_kv",
    "paged_attention",
    "rope",
    "sage_quantize",
    "sample",
    "sampling_probabilities",
]
