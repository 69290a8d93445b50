"""Quantising the indexer's queries and keys, and writing and reading its cache. One kernel does it all."""

from attngen_families.common import portable
from attngen_families.family import Family

FAMILY = Family(
    name="index_cache", template="indexer/cache/kernel.cu.j2", axes=(), backends=(portable(threads=256),)
)
