"""Rotating, quantising and caching new tokens. Cache formats and RoPE options are chosen at run time."""

from attngen_families.axes import Variant
from attngen_families.common import ALL_SMS, DTYPE, number
from attngen_families.family import Backend, Family, Tiles


def _resources(_: Tiles, fixed: Variant) -> Tiles:
    # From SM 100 on, the same code needs a few more registers.
    return {"threads": 128, "shared_bytes": 0, "blocks_per_sm": 6 if number(fixed, "sm") < 100 else 5}


FAMILY = Family(
    name="append_kv",
    template="cache/append_kv/kernel.cu.j2",
    axes=(DTYPE,),
    backends=(Backend("portable", ALL_SMS, derive=_resources),),
)
