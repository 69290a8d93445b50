"""Attention for inference, on a CUDA library that `gen-kernels` builds ahead of time."""

from attngen import reference
from attngen._attention import attention, attention_kv, attention_qkv, paged_attention
from attngen._errors import NoKernelError
from attngen._planning import explain, workspace_size

__all__ = [
    "NoKernelError",
    "attention",
    "attention_kv",
    "attention_qkv",
    "explain",
    "paged_attention",
    "reference",
    "workspace_size",
]
