"""Linear attention, as in the hybrid models: a request keeps a state of fixed size, not a cache of keys."""

from attngen._families.linear.mixers import delta_rule, mamba2
from attngen._families.linear.replay import Replay

__all__ = ["Replay", "delta_rule", "mamba2"]
