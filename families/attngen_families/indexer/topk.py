"""The columns of each row's highest scores. One kernel serves every dtype, length and count."""

from attngen_families.common import portable
from attngen_families.family import Family

FAMILY = Family(
    name="topk",
    template="indexer/topk/kernel.cu.j2",
    axes=(),
    backends=(portable(threads=1024, shared_bytes=65 * 1024),),
)
