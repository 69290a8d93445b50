"""Attention for a few queries of each sequence, with the keys split across the chip."""

from attngen_families.attention.axes import AXES, NARROW, RULES, slab_bytes
from attngen_families.axes import HEAD_DIMS, Axis, Variant, bulky_flag
from attngen_families.cards import shared_limit
from attngen_families.common import ALL_SMS, KV_DTYPE, number
from attngen_families.family import Backend, Choices, Family, Rule, Tiles

_STEP_KEYS = 16
_WIDENS_AND_SKIPS = (
    "32 rows of skip_softmax on quantised keys do not fit either; tiles of 16 serve those calls"
)
_CHOICES = {"warps": (1, 2, 4, 8), "key_stages": (2, 3, 4, 6), "blocks_per_sm": (1, 2, 3, 4)}


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _step_bytes(dim: int, fixed: Variant) -> int:
    """Shared memory for one step's K or V, which is kept as the cache stores it."""
    if fixed["kv_dtype"] == "nvfp4":
        block_scales = _round_up(dim // 16, 4) + 4
        return _round_up(_STEP_KEYS * (max(dim // 2, 32) + block_scales), 128)
    is_narrow = fixed["kv_dtype"] != "same" or fixed["dtype"] in NARROW
    return _STEP_KEYS * (dim if is_narrow else slab_bytes(dim))


def _squad_warps(tiles: Tiles) -> int:
    """The warps that divide a step's channels."""
    return 4 if tiles["dim_v"] > 256 else 1


def _choices(tiles: Tiles, _: Variant) -> Choices:
    return {**_CHOICES, "warps": tuple(warps for warps in _CHOICES["warps"] if warps >= _squad_warps(tiles))}


def _needs_few_registers(tiles: Tiles, fixed: Variant) -> bool:
    """Whether a third block would fit beside the two that the tiles ask for."""
    is_plain = fixed.get("custom_mask") is False and fixed.get("variant", "none") == "none"
    shape = (fixed["sm"], tiles["blocks_per_sm"], tiles["warps"], fixed["rows"])
    return is_plain and shape == (90, 2, 4, 16) and tiles["dim_v"] <= 128


def _resources(tiles: Tiles, fixed: Variant) -> Tiles:
    rows, warps, squad = number(fixed, "rows"), tiles["warps"], _squad_warps(tiles)
    qk, v = tiles["dim_qk"] // squad, tiles["dim_v"] // squad
    stages = tiles["key_stages"] * (_step_bytes(qk, fixed) + _step_bytes(v, fixed))
    warp_spaces = _round_up(warps * max(stages, 4 * rows * v), 1024)  # float32 sums take the stages' place
    score_shares = 2 * warps * 4 * rows * _STEP_KEYS if squad > 1 else 0
    bookkeeping = _round_up(512 + 8 * rows * warps, 1024)  # a total for each row and warp, and the schedule
    shared = rows * slab_bytes(tiles["dim_qk"]) + warp_spaces + score_shares + bookkeeping
    return {
        "rows": rows,
        "keys": _STEP_KEYS,
        "threads": 32 * warps,
        "squad_warps": squad,
        "shared_bytes": shared,
        "has_spare_block": _needs_few_registers(tiles, fixed) and 3 * (shared + 1024) <= shared_limit(90),
    }


FAMILY = Family(
    name="decode",
    template="attention/decode/kernel.cu.j2",
    tile_struct={"rows": "int", "squad_warps": "int", "has_spare_block": "bool"},
    takes_variants=True,
    # `rows` counts the query rows of one tile: grouped heads times tokens.
    axes=(*AXES, bulky_flag("key_blocks"), Axis("rows", (16, 32), default=(16, 32), compiled=True)),
    rules=(
        *RULES,
        Rule(
            "32 rows of a head size above 128 do not fit a warp's registers; tiles of 16 serve those calls",
            {"rows": [32], "head_dim": frozenset(dim for dim in HEAD_DIMS if max(dim.qk, dim.v) > 128)},
        ),
        Rule(_WIDENS_AND_SKIPS, {"rows": [32], "skip_softmax": [True], "dtype": NARROW}),
        Rule(_WIDENS_AND_SKIPS, {"rows": [32], "skip_softmax": [True], "kv_dtype": KV_DTYPE.values[1:]}),
    ),
    backends=(
        Backend(
            "portable",
            sms=ALL_SMS,
            tile_table="decode_portable.yaml",
            tile_fields=("warps", "key_stages", "blocks_per_sm"),
            tile_choices=_choices,
            derive=_resources,
        ),
    ),
)
