"""Attention for a few queries of each sequence, with the keys split across the chip."""

from attngen_generator._axes import Axis, Variant
from attngen_generator._families._attention import AXES, RULES, slab_bytes
from attngen_generator._families._common import ALL_SMS, PORTABLE_SHARED_LIMIT
from attngen_generator._family import Backend, Family, Tiles


def _resources(tiles: Tiles, fixed: Variant) -> Tiles:
    rows = fixed["rows"]
    assert isinstance(rows, int)
    qk, v = slab_bytes(tiles["dim_qk"]), slab_bytes(tiles["dim_v"])
    return {
        "rows": rows,
        "threads": 128,
        "shared_bytes": rows * qk + tiles["key_stages"] * tiles["keys"] * (qk + v) + 256,
        "blocks_per_sm": 2,
    }


FAMILY = Family(
    name="decode",
    # `rows` counts the query rows of one tile: grouped heads times tokens.
    axes=(*AXES, Axis("rows", (16, 32), default=(16, 32), compiled=True)),
    rules=RULES,
    backends=(
        Backend(
            "portable",
            sms=ALL_SMS,
            shared_limit=PORTABLE_SHARED_LIMIT,
            tile_table="decode_portable.yaml",
            tile_fields=("keys", "key_stages"),
            derive=_resources,
        ),
    ),
)
