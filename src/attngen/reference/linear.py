"""`attngen.linear` in plain PyTorch."""

from attngen._families.linear.reference.mixers import delta_rule, mamba2

__all__ = ["delta_rule", "mamba2"]
