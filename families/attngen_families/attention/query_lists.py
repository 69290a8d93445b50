"""Attends prompts whose every query has its own list of key blocks. Calls run without it too, more slowly."""

from attngen_families.common import ALL_SMS, DTYPE, KV_DTYPE
from attngen_families.family import Backend, Family

_TILES = {"threads": 256, "shared_bytes": 3 * 128 * 256 + 1024}  # 128 rows each of Q, K and V

FAMILY = Family(
    name="query_lists",
    template="attention/lists/kernel.cu.j2",
    axes=(DTYPE, KV_DTYPE),
    backends=(
        Backend("hopper", (90,), arch_suffix="a", derive=lambda *_: _TILES | {"blocks_per_sm": 2}),
        Backend("portable", ALL_SMS, derive=lambda *_: _TILES | {"blocks_per_sm": 1}),
    ),
)
