"""Attention for many queries of a sequence at once."""

from collections.abc import Collection

from attngen_families.attention.axes import AXES, NARROW, PAGED, PAGED_ONLY, RULES, UNPAGED, WIDE, slab_bytes
from attngen_families.axes import HEAD_DIMS, Value, Variant, flag
from attngen_families.cards import shared_limit
from attngen_families.common import ALL_SMS
from attngen_families.family import Backend, Choices, Family, Loader, Rule, Tiles

_AXES = (
    *AXES,
    flag("sage", rare=True),
    flag("dropout", rare=True, compiled=True),
    flag("key_blocks", rare=True),
    flag("fine_mask", rare=True, compiled=True),  # it has tiles of its own
)
_EVERYDAY = {"dtype": (*WIDE, "fp8"), "kv_dtype": ("same",)} | {
    axis.name: (False,) for axis in _AXES if axis.rare
}
_UNPAGED_ONLY = {"layout": UNPAGED, "kv_dtype": ["same"]} | dict.fromkeys(
    (*PAGED_ONLY, "key_blocks"), (False,)
)
# Along a list, these kernels know a key only by its rank.
_BY_KEY = ("alibi", "tree_mask", "beams", "custom_mask", "bias", "distance_bias", "skip_softmax")
_SCORE_OPTIONS = (
    "alibi",
    "softcapping",
    "chunks",
    "key_ranges",
    "bias",
    "distance_bias",
    "token_sinks",
    "skip_softmax",
    "dropout",
)
_NOT_FINE: dict[str, Collection[Value]] = {
    "sm": frozenset(ALL_SMS) - {90},
    "layout": PAGED,
    "dtype": NARROW,
    "head_dim": frozenset(dim for dim in HEAD_DIMS if max(dim) > 128),
    **dict.fromkeys(_SCORE_OPTIONS, (True,)),
}
_UNLISTED = {"key_blocks": (False,)}
_NEVER_LISTED = dict.fromkeys((*_BY_KEY, "ring", "key_ranges", "sage"), (False,))
_LISTED = Loader("listed", {"layout": PAGED, "key_blocks": (True,), **_NEVER_LISTED})
_WIDEST_RUN = 128  # the largest head size whose pages are copied a run of keys at a time
_WIDEST_SHARED = 128  # and the largest whose short sequences share tiles


def _buffer_bytes(tiles: Tiles, fixed: Variant, *, on_hopper: bool) -> int:
    is_narrow = fixed["dtype"] in NARROW
    qk, v = (slab_bytes(tiles[dim] // (2 if is_narrow else 1)) for dim in ("dim_qk", "dim_v"))
    keys, stages = tiles["keys"], tiles["key_stages"]
    queries_and_keys = (tiles["query_stages"] * tiles["rows"] + stages * keys) * qk
    if not (is_narrow and on_hopper):
        return queries_and_keys + stages * keys * v
    # 8-bit values land first, by TMA in three pieces, and are transposed into stages with eight more rows.
    landed = 3 * min(keys * v, 16384) if fixed["loader"] == "tma" else keys * v
    return queries_and_keys + landed + stages * (tiles["dim_v"] + 8) * slab_bytes(keys // 2)


def _is_paired(tiles: Tiles) -> bool:
    """Whether two blocks share each tile, as one has no registers for so wide an output."""
    return tiles["dim_v"] > 256


def _loader_tiles(tiles: Tiles, fixed: Variant) -> Tiles:
    if fixed["loader"] == "tma":
        return {"uses_tma": True, "copies_runs": False, "loading_warps": 3 if _is_paired(tiles) else 1}
    is_plain = fixed["dtype"] in WIDE and fixed["kv_dtype"] == "same"
    lies_in_order = all(fixed.get(axis) is False for axis in ("beams", "ring", "key_blocks"))
    can_copy_runs = is_plain and lies_in_order and tiles["dim_qk"] <= _WIDEST_RUN
    # Runs take so few instructions that a warp can be left to find the next tile meanwhile.
    warps = {96: 3, 128: 2}.get(tiles["keys"], 4) if can_copy_runs else 4
    copies_runs = can_copy_runs and tiles["keys"] % (32 * warps) == 0
    return {"uses_tma": False, "copies_runs": copies_runs, "loading_warps": warps}


def _can_share_tiles(tiles: Tiles, fixed: Variant) -> bool:
    """Whether the kernel has an entry point for short sequences."""
    is_plain = all(fixed.get(axis) is False for axis in (*_SCORE_OPTIONS, "custom_mask"))
    return (
        is_plain
        and fixed.get("variant", "none") == "none"
        and fixed["dtype"] in WIDE
        and tiles["dim_qk"] <= _WIDEST_SHARED
    )


def _staging_tiles(tiles: Tiles, fixed: Variant, room: int) -> Tiles:
    """A consumer warp's room holds a step's bias, and then its whole output or 32 channels of eight rows."""
    is_narrow = fixed["dtype"] in NARROW
    bias = 1024 * -(-tiles["keys"] // (16 if is_narrow else 32))
    stages_bias = fixed.get("bias") is not False and bias <= room
    outputs = (512,) if is_narrow else (16 * slab_bytes(tiles["dim_v"]), 512)
    output = next((size for size in outputs if size <= room), 0)
    return {"staging_bytes": max(output, bias * stages_bias), "stages_bias": stages_bias}


def _hopper_resources(tiles: Tiles, fixed: Variant) -> Tiles:
    is_paired, loader = _is_paired(tiles), _loader_tiles(tiles, fixed)
    relays = is_paired and loader["uses_tma"]
    if is_paired:  # a block has half the channels
        tiles = {**tiles, "dim_qk": tiles["dim_qk"] // 2, "dim_v": tiles["dim_v"] // 2}
    partners_scores = 4 * tiles["rows"] * tiles["keys"] if is_paired else 0
    if relays:  # a fifth piece of K, and what one consumer hands the other
        partners_scores = 3 * 128 * tiles["keys"] + 6144
    needed = _buffer_bytes(tiles, fixed, on_hopper=True) + partners_scores + 3072
    warps, is_narrow = tiles["rows"] // 16, fixed["dtype"] in NARROW
    staging = _staging_tiles(tiles, fixed, room=(shared_limit(90) - needed) // warps)
    return {
        **staging,
        "threads": 128 * (tiles["rows"] // 64 + 1),  # a warpgroup for every 64 rows, and one that loads
        "shared_bytes": needed + warps * staging["staging_bytes"],
        "blocks_per_sm": 2 if fixed["fine_mask"] and tiles["rows"] == 64 else 1,
        **loader,
        "is_paired": is_paired,
        "relays": relays,
        "shares_tiles": loader["uses_tma"] and _can_share_tiles(tiles, fixed),
        # Skip-softmax judges a step by all before it, and combining knows nothing of Sage's scales. A third
        # consumer or a wide 8-bit V leaves no registers.
        "splits_keys": not (
            fixed["skip_softmax"]
            or fixed["dropout"]
            or fixed.get("sage") is True
            or (tiles["rows"] > 128 and not loader["copies_runs"] and "softcapping" in fixed)
            or (is_narrow and tiles["dim_v"] > 128)
        ),
    }


def _hopper_choices(tiles: Tiles, fixed: Variant) -> Choices:
    is_narrow = fixed["dtype"] in NARROW
    if fixed["loader"] == "tma":
        keys = (64, 128, 256) if is_narrow else tuple(range(32, 257, 16))
    else:  # a lane finds each key, and 8-bit values are transposed 64 at a time
        keys = (64, 128) if is_narrow else tuple(range(32, 129, 16))
    if fixed["fine_mask"]:
        return {"rows": (64,), "keys": (64,), "query_stages": (1, 2), "key_stages": (2, 3, 4)}
    if _is_paired(tiles):
        stages = (2,) if fixed["loader"] == "tma" else (2, 3, 4)
        return {"rows": (128,), "keys": (32, 48, 64), "query_stages": (1,), "key_stages": stages}
    # With a narrow V the consumers take turns, which needs two of them. Only the narrowest has room for four.
    rows = (64, 128, 192) if tiles["dim_v"] > 128 else (128, 192) if tiles["dim_v"] > 32 else (128, 192, 256)
    return {
        "rows": rows,
        "keys": keys,
        "query_stages": (1, 2),
        "key_stages": (2, 3, 4) if fixed["kv_dtype"] == "same" else (3, 4),  # widening takes a stage
    }


def _blackwell_resources(tiles: Tiles, fixed: Variant) -> Tiles:
    return {
        "staging_bytes": 0,
        "threads": 640,
        "shared_bytes": _buffer_bytes(tiles, fixed, on_hopper=False) + 7168,
        "blocks_per_sm": 1,
        "uses_tma": fixed["loader"] == "tma",
        "splits_keys": False,
    }


def _portable_resources(tiles: Tiles, fixed: Variant) -> Tiles:
    qk, v = slab_bytes(tiles["dim_qk"]), slab_bytes(tiles["dim_v"])
    # Carrying fp16's sums takes the last registers of the largest tile.
    is_full = fixed["dtype"] == "fp16" and tiles["rows"] * tiles["dim_v"] >= 128 * 128 and tiles["keys"] > 32
    return {
        "threads": 128,
        "shared_bytes": tiles["rows"] * qk + tiles["keys"] * (qk + v) + 1280,
        "blocks_per_sm": 2,
        "splits_keys": not (fixed["skip_softmax"] or fixed["dropout"] or is_full),
    }


FAMILY = Family(
    name="prefill",
    template="attention/prefill/kernel.cu.j2",
    tile_struct={
        "rows": "int",
        "keys": "int",
        "uses_tma": "bool",
        "splits_keys": "bool",
        "is_paired": "bool",
        "relays": "bool",
        "shares_tiles": "bool",
    },
    takes_variants=True,
    axes=_AXES,
    rules=(
        *RULES,
        Rule("sage needs an 8-bit dtype", {"dtype": WIDE, "sage": [True]}),
        Rule("sage needs an unpaged layout", {"layout": PAGED, "sage": [True]}),
        Rule("dropout needs an unpaged layout", {"layout": PAGED, "dropout": [True]}),
        Rule("dropout needs a 16-bit dtype", {"dtype": NARROW, "dropout": [True]}),
        Rule("dropout excludes skip_softmax", {"skip_softmax": [True], "dropout": [True]}),
        *(
            Rule(f"decode kernels serve key_blocks with {name}", {"key_blocks": [True], name: [True]})
            for name in _BY_KEY
        ),
        Rule("fine_mask needs custom_mask", {"fine_mask": [True], "custom_mask": [False]}),
        *(
            Rule(
                "fine_mask is for unpaged 16-bit heads of up to 128 on SM 90, with plain scores",
                {"fine_mask": [True], axis: values},
            )
            for axis, values in _NOT_FINE.items()
        ),
    ),
    backends=(
        Backend(
            "hopper",
            sms=(90,),
            arch_suffix="a",
            tile_table="prefill_hopper.yaml",
            tile_fields=("rows", "keys", "query_stages", "key_stages"),
            tile_choices=_hopper_choices,
            derive=_hopper_resources,
            loaders=(
                Loader(
                    "tma", {**_UNPAGED_ONLY, "dtype": WIDE, "sage": [False]}, unnamed=("quantized_output",)
                ),
                Loader("tma", {**_UNPAGED_ONLY, "dtype": NARROW}),
                Loader("gather", {"layout": PAGED, "sage": [False], **_UNLISTED}),
                _LISTED,
            ),
        ),
        Backend(
            "blackwell",
            sms=(100,),
            arch_suffix="a",
            is_gated=True,
            tile_table="prefill_blackwell.yaml",
            tile_fields=("rows", "keys", "query_stages", "key_stages"),
            derive=_blackwell_resources,
            loaders=(
                Loader("tma", {**_EVERYDAY, "layout": UNPAGED}),
                Loader("gather", {**_EVERYDAY, "layout": PAGED}),
            ),
        ),
        Backend(
            "portable",
            sms=ALL_SMS,
            tile_table="prefill_portable.yaml",
            tile_fields=("rows", "keys"),
            tile_choices=lambda *_: {"rows": (64, 128), "keys": (16, 32, 48, 64, 96, 128)},
            derive=_portable_resources,
            loaders=(Loader("", _UNLISTED), _LISTED),
        ),
    ),
)
