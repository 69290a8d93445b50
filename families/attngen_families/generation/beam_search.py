"""The steps of a beam search, and its final gather. One kernel serves every dtype and width."""

from attngen_families.common import portable
from attngen_families.family import Family

FAMILY = Family(
    name="beam_search",
    template="generation/beam_search/kernel.cu.j2",
    axes=(),
    backends=(portable(threads=256, blocks_per_sm=2),),
)
