"""Modules that stand in for other libraries' forward passes, with their names and conventions."""

from attngen.compat import deep_gemm, flash_attn, flash_attn_interface, flash_mla, trtllm

__all__ = ["deep_gemm", "flash_attn", "flash_attn_interface", "flash_mla", "trtllm"]
