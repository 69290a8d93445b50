"""Modules that stand in for other libraries' forward passes, with their names and conventions."""

from attngen.compat import (
    causal_conv1d,
    deep_gemm,
    fla,
    flash_attn,
    flash_attn_interface,
    flash_mla,
    mamba_ssm,
    trtllm,
)

__all__ = [
    "causal_conv1d",
    "deep_gemm",
    "fla",
    "flash_attn",
    "flash_attn_interface",
    "flash_mla",
    "mamba_ssm",
    "trtllm",
]
