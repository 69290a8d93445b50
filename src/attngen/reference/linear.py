"""`attngen.linear` in plain PyTorch."""

from attngen._families.linear.reference.conv import causal_conv
from attngen._families.linear.reference.mixers import delta_rule, mamba2
from attngen._families.linear.reference.norm import gated_norm

__all__ = ["causal_conv", "delta_rule", "gated_norm", "mamba2"]
