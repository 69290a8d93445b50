"""Linear attention, as in the hybrid models: a request keeps a state of fixed size, not a cache of keys."""

from attngen._families.linear.conv import causal_conv
from attngen._families.linear.mixers import delta_rule, mamba2
from attngen._families.linear.norm import gated_norm
from attngen._families.linear.replay import Replay

__all__ = ["Replay", "causal_conv", "delta_rule", "gated_norm", "mamba2"]
