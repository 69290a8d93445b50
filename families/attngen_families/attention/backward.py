"""The gradients of Q, K, V and the sinks."""

from attngen_families.attention.axes import slab_bytes
from attngen_families.axes import HEAD_DIM, HEAD_DIMS, Variant, bulky_flag, flag
from attngen_families.cards import shared_limit
from attngen_families.common import ALL_SMS, DTYPE
from attngen_families.family import Backend, Choices, Family, Rule, Tiles

_MOST_SUMMED_CHANNELS = 320  # of dK and dV together, in a thread's registers
_HOPPER_HELD = 128


def _row_bytes(tiles: Tiles) -> int:
    return slab_bytes(tiles["dim_qk"]) + slab_bytes(tiles["dim_v"])


def _sums_values_apart(tiles: Tiles) -> bool:
    return tiles["dim_qk"] + tiles["dim_v"] > _MOST_SUMMED_CHANNELS


def _is_fused(tiles: Tiles, fixed: Variant) -> bool:
    """Tiles of keys take turns at dQ, which needs room to stage it, and that none of them skips a step."""
    return tiles["dim_qk"] <= 128 and fixed.get("custom_mask") is False and fixed.get("key_ranges") is False


def _hopper_resources(tiles: Tiles, fixed: Variant) -> Tiles:
    rows, stages, is_fused = tiles["rows"], tiles["stages"], _is_fused(tiles, fixed)
    held = _HOPPER_HELD * _row_bytes(tiles)
    streamed = stages * (rows if is_fused else max(rows, tiles["keys"])) * _row_bytes(tiles)
    for_queries = rows * (2 * slab_bytes(_HOPPER_HELD) + 4 * tiles["dim_qk"]) if is_fused else 0
    needed = held + streamed + for_queries + -(-(8 * stages * rows + 512) // 1024) * 1024
    held_stages = 2 if needed + held <= shared_limit(90) else 1
    return {
        "threads": 384,
        "shared_bytes": needed + (held_stages - 1) * held,
        "blocks_per_sm": 1,
        "held": _HOPPER_HELD,
        "held_stages": held_stages,
        "is_fused": is_fused,
        "sums_values_apart": _sums_values_apart(tiles),
    }


def _hopper_choices(tiles: Tiles, fixed: Variant) -> Choices:
    widths = tuple(range(32, 129, 16))
    return {"rows": widths, "keys": (tiles["keys"],) if _is_fused(tiles, fixed) else widths, "stages": (2, 3)}


def _portable_resources(tiles: Tiles, fixed: Variant) -> Tiles:
    return {
        "threads": 2 * tiles["held"],
        "shared_bytes": (tiles["held"] + 2 * max(tiles["rows"], tiles["keys"])) * _row_bytes(tiles) + 2048,
        "blocks_per_sm": 128 // tiles["held"],
        "is_fused": False,
        "sums_values_apart": _sums_values_apart(tiles),
    }


FAMILY = Family(
    name="backward",
    template="attention/backward/kernel.cu.j2",
    tile_struct={
        "held": "int",
        "rows": "int",
        "keys": "int",
        "is_fused": "bool",
        "sums_values_apart": "bool",
    },
    axes=(
        DTYPE,
        HEAD_DIM,
        flag("alibi"),
        flag("softcapping"),
        flag("dropout", rare=True),
        *map(bulky_flag, ("key_ranges", "custom_mask", "bias", "distance_bias")),
    ),
    rules=(
        Rule(
            "gradients need head sizes of up to 256",
            {"head_dim": frozenset(dim for dim in HEAD_DIMS if max(dim) > 256)},
        ),
    ),
    backends=(
        Backend(
            "hopper",
            sms=(90,),
            arch_suffix="a",
            tile_table="backward_hopper.yaml",
            tile_fields=("rows", "keys", "stages"),
            tile_choices=_hopper_choices,
            derive=_hopper_resources,
        ),
        Backend(
            "portable",
            sms=ALL_SMS,
            tile_table="backward_portable.yaml",
            tile_fields=("held", "rows", "keys"),
            tile_choices=lambda *_: {"held": (64, 128), "rows": (16, 32, 48, 64), "keys": (16, 32, 48, 64)},
            derive=_portable_resources,
        ),
    ),
)
