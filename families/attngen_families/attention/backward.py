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


def _has_wide_sums(tiles: Tiles) -> bool:
    return tiles["dim_qk"] + tiles["dim_v"] > _MOST_SUMMED_CHANNELS


def _is_fused(tiles: Tiles, fixed: Variant) -> bool:
    """Tiles of keys take turns at dQ, which needs room to stage it, and that none of them skips a step."""
    return tiles["dim_qk"] <= 128 and fixed.get("custom_mask") is False and fixed.get("key_ranges") is False


def _hopper_resources(tiles: Tiles, fixed: Variant) -> Tiles:
    rows, stages, row_bytes = tiles["rows"], tiles["stages"], _row_bytes(tiles)
    is_fused, splits_roles = _is_fused(tiles, fixed), _has_wide_sums(tiles)
    held_keys = _HOPPER_HELD // 2 if splits_roles else _HOPPER_HELD
    # Between consumers and adders: dS and three halves of dQ, or P.
    passed = rows * (
        slab_bytes(held_keys) + 6 * tiles["dim_qk"] if is_fused else 4 * held_keys * splits_roles
    )

    def shared_bytes(held_stages: int) -> int:
        over_keys = (held_stages * held_keys + stages * rows) * row_bytes + passed
        over_queries = 0 if is_fused else (held_stages * _HOPPER_HELD + stages * tiles["keys"]) * row_bytes
        return max(over_keys, over_queries) + -(-(12 * stages * rows + 512) // 1024) * 1024

    held_stages = 2 if shared_bytes(2) <= shared_limit(90) else 1
    return {
        "threads": 384,
        "shared_bytes": shared_bytes(held_stages),
        "blocks_per_sm": 1,
        "held": _HOPPER_HELD,
        "held_keys": held_keys,
        "held_stages": held_stages,
        "is_fused": is_fused,
        "splits_roles": splits_roles,
        "sums_values_apart": False,
    }


def _hopper_choices(tiles: Tiles, fixed: Variant) -> Choices:
    widths = tuple(range(32, 129, 16))
    return {"rows": widths, "keys": (tiles["keys"],) if _is_fused(tiles, fixed) else widths, "stages": (2, 3)}


def _portable_resources(tiles: Tiles, fixed: Variant) -> Tiles:
    return {
        "threads": 2 * tiles["held"],
        "shared_bytes": (tiles["held"] + 2 * max(tiles["rows"], tiles["keys"])) * _row_bytes(tiles) + 2048,
        "blocks_per_sm": 128 // tiles["held"],
        "held_keys": tiles["held"],
        "is_fused": False,
        "splits_roles": False,
        "sums_values_apart": _has_wide_sums(tiles),
    }


FAMILY = Family(
    name="backward",
    template="attention/backward/kernel.cu.j2",
    tile_struct={
        "held": "int",
        "held_keys": "int",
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
