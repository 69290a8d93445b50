"""Moving tokens within a cache, for move_kv and compact_kv. One kernel serves every format."""

from attngen_generator._families._common import portable
from attngen_generator._family import Family

FAMILY = Family(name="move_kv", axes=(), backends=(portable(threads=256, blocks_per_sm=4),))
