"""Modules that stand in for other libraries' functions, with their names and conventions."""

from attngen.compat import (
    causal_conv1d,
    deep_gemm,
    fla,
    flash_attn,
    flash_attn_interface,
    flash_mla,
    mamba_ssm,
    sageattention,
    sdpa,
    trtllm,
)
from attngen.compat.sdpa import scaled_dot_product_attention

__all__ = [
    "causal_conv1d",
    "deep_gemm",
    "fla",
    "flash_attn",
    "flash_attn_interface",
    "flash_mla",
    "mamba_ssm",
    "sageattention",
    "scaled_dot_product_attention",
    "sdpa",
    "trtllm",
]
