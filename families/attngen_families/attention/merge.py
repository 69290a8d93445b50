"""Joining partial attention results. One kernel serves every dtype and head size."""

from attngen_families.common import portable
from attngen_families.family import Family

FAMILY = Family(
    name="merge",
    template="attention/merge/kernel.cu.j2",
    axes=(),
    backends=(portable(threads=128, blocks_per_sm=6),),
)
