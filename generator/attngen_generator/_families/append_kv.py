"""Rotating, quantising and caching new tokens. Cache formats and RoPE options are chosen at run time."""

from attngen_generator._families._common import DTYPE, portable
from attngen_generator._family import Family

FAMILY = Family(name="append_kv", axes=(DTYPE,), backends=(portable(threads=128),))
