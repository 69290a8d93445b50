"""The columns of each row's highest scores. One kernel serves every dtype, length and count."""

from attngen_generator._families._common import portable
from attngen_generator._family import Family

FAMILY = Family(name="topk", axes=(), backends=(portable(threads=1024, shared_bytes=65 * 1024),))
