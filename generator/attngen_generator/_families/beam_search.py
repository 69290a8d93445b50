"""The steps of a beam search, and its final gather. One kernel serves every dtype and width."""

from attngen_generator._families._common import portable
from attngen_generator._family import Family

FAMILY = Family(name="beam_search", axes=(), backends=(portable(threads=256, blocks_per_sm=2),))
