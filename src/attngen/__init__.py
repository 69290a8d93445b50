"""Attention for inference, on a CUDA library that `gen-kernels` builds ahead of time."""

from attngen import reference, rope
from attngen._append_kv import append_kv
from attngen._attention import attention, attention_kv, attention_qkv, paged_attention
from attngen._compact_kv import compact_kv
from attngen._errors import NoKernelError
from attngen._mask import Mask
from attngen._merge import merge
from attngen._move_kv import move_kv
from attngen._planning import explain, workspace_size
from attngen._t5 import t5_bias
from attngen._variant import BoundVariant, Variant

__all__ = [
    "BoundVariant",
    "Mask",
    "NoKernelError",
    "Variant",
    "append_kv",
    "attention",
    "attention_kv",
    "attention_qkv",
    "compact_kv",
    "explain",
    "merge",
    "move_kv",
    "paged_attention",
    "reference",
    "rope",
    "t5_bias",
    "workspace_size",
]
