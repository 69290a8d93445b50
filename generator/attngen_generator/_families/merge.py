"""Joining partial attention results. One kernel serves every dtype and head size."""

from attngen_generator._families._common import portable
from attngen_generator._family import Family

FAMILY = Family(name="merge", axes=(), backends=(portable(threads=128, blocks_per_sm=6),))
