"""Quantising Q, K and V for attention with Sage scales. One kernel serves every dtype and head size."""

from attngen_generator._families._common import portable
from attngen_generator._family import Family

FAMILY = Family(name="sage_quantize", axes=(), backends=(portable(threads=256),))
