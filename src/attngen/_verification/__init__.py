"""Checks the kernels of a built library against the reference."""

from .calls import Call
from .case import Case
from .comparison import Mismatch, compare, verify
from .coverage import FAMILIES, calls_for, verify_kernel

__all__ = ["FAMILIES", "Call", "Case", "Mismatch", "calls_for", "compare", "verify", "verify_kernel"]
