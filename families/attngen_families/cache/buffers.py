"""Filling and copying batch buffers. One kernel serves every dtype."""

from attngen_families.common import portable
from attngen_families.family import Family

FAMILY = Family(
    name="buffers",
    template="cache/buffers/kernel.cu.j2",
    axes=(),
    backends=(portable(threads=256, blocks_per_sm=4),),
)
