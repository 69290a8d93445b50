"""Attention of many heads over one latent cache: all of a request's keys, or those that each query lists."""

from dataclasses import replace

from attngen_families.axes import Axis, Variant
from attngen_families.cards import shared_limit
from attngen_families.common import ALL_SMS, DTYPE, KV_DTYPE, number
from attngen_families.family import Backend, Family, Rule, Tiles

_PACKED_RULE = "a packed cache has 512 FP8 channels and 64 of bf16"
_CACHE_ALIASES = {alias: value for alias, value in KV_DTYPE.aliases.items() if value in ("same", "fp8")}


def _hopper_resources(_: Tiles, fixed: Variant) -> Tiles:
    slab, stages = 64 * 128, 3
    stage = (number(fixed, "latent_dim") // 64 + 1) * slab  # the last slab holds RoPE channels, then weights
    return {
        "rows": 64,
        "keys": 64,
        "key_stages": stages,
        "threads": 384,
        "shared_bytes": stages * stage + 5 * 2048 + 1024,  # the queries that no register holds, and notes
        "blocks_per_sm": 1,
        "uses_tma": fixed["kv_dtype"] == "same",
    }


def _portable_resources(_: Tiles, fixed: Variant) -> Tiles:
    rows, keys = 32, 32
    stage = keys * 2 * (number(fixed, "latent_dim") + number(fixed, "rope_dim"))
    rest = 4 * rows * keys * 4 + 1024  # four warps' shares of each score, and bookkeeping
    stages = min((shared_limit(number(fixed, "sm")) - rest) // stage, 4)
    return {
        "rows": rows,
        "keys": keys,
        "key_stages": stages,
        "threads": 256,
        "shared_bytes": stages * stage + rest,
        "blocks_per_sm": 1,
    }


FAMILY = Family(
    name="mla",
    template="mla/kernel.cu.j2",
    tile_struct={"rows": "int", "uses_tma": "bool"},
    axes=(
        DTYPE,
        replace(KV_DTYPE, values=("same", "fp8", "packed"), aliases=_CACHE_ALIASES),
        Axis("latent_dim", (256, 448, 512), default=(512,), compiled=True, label="latent{value}"),
        Axis("rope_dim", (0, 64), default=(64,), compiled=True, label="rope{value}"),
    ),
    rules=(
        Rule(
            "only a latent_dim of 512 goes without RoPE channels", {"latent_dim": [256, 448], "rope_dim": [0]}
        ),
        Rule(_PACKED_RULE, {"kv_dtype": ["packed"], "latent_dim": [256, 448]}),
        Rule(_PACKED_RULE, {"kv_dtype": ["packed"], "rope_dim": [0]}),
        Rule(_PACKED_RULE, {"kv_dtype": ["packed"], "dtype": ["fp16"]}),
    ),
    backends=(
        Backend("hopper", sms=(90,), arch_suffix="a", derive=_hopper_resources),
        Backend("portable", sms=ALL_SMS, derive=_portable_resources),
    ),
)
