"""Quantising the indexer's queries and keys, and writing and reading its cache. One kernel does it all."""

from attngen_generator._families._common import portable
from attngen_generator._family import Family

FAMILY = Family(name="index_cache", axes=(), backends=(portable(threads=256),))
