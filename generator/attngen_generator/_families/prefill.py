"""Attention for many queries of a sequence at once."""

from attngen_generator._axes import Variant, shared_limit
from attngen_generator._families._attention import AXES, PAGED, PAGED_ONLY, RULES, UNPAGED, slab_bytes
from attngen_generator._families._common import ALL_SMS
from attngen_generator._family import Backend, Family, Loader, Tiles


def _hopper_resources(tiles: Tiles, fixed: Variant) -> Tiles:
    qk, v = slab_bytes(tiles["dim_qk"]), slab_bytes(tiles["dim_v"])
    queries = tiles["query_stages"] * tiles["rows"] * qk
    keys_and_values = tiles["key_stages"] * tiles["keys"] * (qk + v)
    needed = queries + keys_and_values + 3072
    staging = tiles["rows"] // 16 * 512  # for the output, if there is room
    stages_output = needed + staging <= shared_limit(90)
    return {
        "stages_output": stages_output,
        "threads": 128 * (tiles["rows"] // 64 + 1),  # a warpgroup for every 64 rows, and one that loads
        "shared_bytes": needed + staging * stages_output,
        "blocks_per_sm": 1,
        "uses_tma": fixed["loader"] == "tma",
    }


def _portable_resources(tiles: Tiles, fixed: Variant) -> Tiles:
    qk, v = slab_bytes(tiles["dim_qk"]), slab_bytes(tiles["dim_v"])
    return {
        "threads": 128,
        "shared_bytes": tiles["rows"] * qk + tiles["keys"] * (qk + v) + 1280,
        "blocks_per_sm": 2,
    }


FAMILY = Family(
    name="prefill",
    takes_variants=True,
    axes=AXES,
    rules=RULES,
    backends=(
        Backend(
            "hopper",
            sms=(90,),
            arch_suffix="a",
            tile_table="prefill_hopper.yaml",
            tile_fields=("rows", "keys", "query_stages", "key_stages"),
            derive=_hopper_resources,
            loaders=(
                Loader(
                    "tma", {"layout": UNPAGED, "kv_dtype": ["same"]} | dict.fromkeys(PAGED_ONLY, (False,))
                ),
                Loader("gather", {"layout": PAGED}),
            ),
        ),
        Backend(
            "portable",
            sms=ALL_SMS,
            tile_table="prefill_portable.yaml",
            tile_fields=("rows", "keys"),
            derive=_portable_resources,
        ),
    ),
)
