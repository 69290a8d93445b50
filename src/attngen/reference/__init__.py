"""attngen's operations in plain PyTorch: what CPU tensors run on, and what kernels are checked against."""

from ._attention import attention, attention_kv, attention_qkv, paged_attention

__all__ = ["attention", "attention_kv", "attention_qkv", "paged_attention"]
