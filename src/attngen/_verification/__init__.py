"""Checks the attention kernels of a built library against the reference, in float64."""

from .calls import Call
from .case import Case
from .comparison import Mismatch, compare, verify
from .coverage import FAMILIES, calls_for, verify_kernel

__all__ = ["FAMILIES", "Call", "Case", "Mismatch", "calls_for", "compare", "verify", "verify_kernel"]
