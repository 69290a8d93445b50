"""Quantising Q, K and V for attention with Sage scales. One kernel serves every dtype and head size."""

from attngen_families.common import portable
from attngen_families.family import Family

FAMILY = Family(
    name="sage_quantize", template="attention/sage/kernel.cu.j2", axes=(), backends=(portable(threads=256),)
)
