"""Filling and copying batch buffers. One kernel serves every dtype."""

from attngen_generator._families._common import portable
from attngen_generator._family import Family

FAMILY = Family(name="buffers", axes=(), backends=(portable(threads=256, blocks_per_sm=4),))
