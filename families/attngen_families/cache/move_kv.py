"""Moving tokens within a cache, for move_kv and compact_kv. One kernel serves every format."""

from attngen_families.common import portable
from attngen_families.family import Family

FAMILY = Family(
    name="move_kv",
    template="cache/move_kv/kernel.cu.j2",
    axes=(),
    backends=(portable(threads=256, blocks_per_sm=4),),
)
