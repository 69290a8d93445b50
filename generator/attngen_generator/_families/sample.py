"""Drawing tokens from logits. One kernel serves every dtype and filter."""

from attngen_generator._families._common import portable
from attngen_generator._family import Family

FAMILY = Family(name="sample", axes=(), backends=(portable(threads=1024),))
