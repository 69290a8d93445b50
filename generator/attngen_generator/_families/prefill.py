"""Attention for many queries of a sequence at once."""

from attngen_generator._axes import Variant, flag
from attngen_generator._families._attention import AXES, PAGED, RULES, needs_pages, slab_bytes
from attngen_generator._families._common import ALL_SMS, PORTABLE_SHARED_LIMIT
from attngen_generator._family import Backend, Family, Loader, Tiles


def _hopper_resources(tiles: Tiles, fixed: Variant) -> Tiles:
    qk, v = slab_bytes(tiles["dim_qk"]), slab_bytes(tiles["dim_v"])
    queries = tiles["query_stages"] * tiles["rows"] * qk
    keys_and_values = tiles["key_stages"] * tiles["keys"] * (qk + v)
    return {
        "threads": 128 * (tiles["rows"] // 64 + 1),  # a warpgroup for every 64 rows, and one that loads
        "shared_bytes": queries + keys_and_values + 1024,
        "blocks_per_sm": 1,
        "uses_tma": fixed["loader"] == "tma",
    }


def _portable_resources(tiles: Tiles, fixed: Variant) -> Tiles:
    qk, v = slab_bytes(tiles["dim_qk"]), slab_bytes(tiles["dim_v"])
    return {
        "threads": 128,
        "shared_bytes": tiles["rows"] * qk + tiles["keys"] * (qk + v) + 256,
        "blocks_per_sm": 2,
    }


FAMILY = Family(
    name="prefill",
    axes=(*AXES, flag("small_pages", rare=True)),
    rules=(*RULES, needs_pages("small_pages")),
    backends=(
        Backend(
            "hopper",
            sms=(90,),
            arch_suffix="a",
            shared_limit=227 * 1024,
            tile_table="prefill_hopper.yaml",
            tile_fields=("rows", "keys", "query_stages", "key_stages"),
            derive=_hopper_resources,
            loaders=(
                Loader(
                    "tma", {"kv_dtype": ["same"], "small_pages": [False], "beams": [False], "ring": [False]}
                ),
                Loader("gather", {"layout": PAGED}),
            ),
        ),
        Backend(
            "portable",
            sms=ALL_SMS,
            shared_limit=PORTABLE_SHARED_LIMIT,
            tile_table="prefill_portable.yaml",
            tile_fields=("rows", "keys"),
            derive=_portable_resources,
        ),
    ),
)
