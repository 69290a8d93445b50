"""Drawing tokens from logits. One kernel serves every dtype and filter."""

from attngen_families.axes import Variant
from attngen_families.cards import resident_blocks
from attngen_families.common import ALL_SMS, number
from attngen_families.family import Backend, Family, Tiles

_THREADS = 1024


def _resources(_: Tiles, fixed: Variant) -> Tiles:
    # The entry point for top-k lists is held to so few registers that only threads limit it.
    listed_blocks = resident_blocks(number(fixed, "sm"), _THREADS, shared_bytes=0)
    return {"threads": _THREADS, "shared_bytes": 0, "blocks_per_sm": 1, "listed_blocks_per_sm": listed_blocks}


FAMILY = Family(
    name="sample",
    template="generation/sample/kernel.cu.j2",
    axes=(),
    backends=(Backend("portable", ALL_SMS, derive=_resources),),
)
