"""The logits of DeepSeek's sparse-attention indexer, over packed or paged keys."""

from attngen_families.axes import Axis, Variant
from attngen_families.common import ALL_SMS
from attngen_families.family import Backend, Family, Tiles

FORMAT = Axis(
    "format",
    ("fp8", "fp4"),
    default=("fp8", "fp4"),
    compiled=True,
    cpp_type="IndexFormat",
    label="{value}",
    aliases={"e4m3": "fp8", "float8_e4m3fn": "fp8", "e2m1": "fp4", "mxfp4": "fp4"},
)

# As in templates/indexer/logits/problem.h.
_PANELS, _PANEL_COLUMNS, _CHANNELS, _STEP_KEYS = 3, 128, 128, 64
_BOOKKEEPING_BYTES = 2048  # weights and barriers


def _hopper_resources(_: Tiles, fixed: Variant) -> Tiles:
    is_fp4 = fixed["format"] == "fp4"
    queries = _PANELS * _PANEL_COLUMNS * _CHANNELS * (2 if is_fp4 else 1)  # FP4 is widened to bfloat16
    key_bytes, key_stages = (_CHANNELS // 2 if is_fp4 else _CHANNELS) + 8, 16  # with room for a scale
    return {
        "threads": 128 * (_PANELS + 1),
        "key_stages": key_stages,
        "shared_bytes": queries + key_stages * _STEP_KEYS * key_bytes + _BOOKKEEPING_BYTES,
        "blocks_per_sm": 1,
        "uses_tma": True,
    }


def _portable_resources(*_: object) -> Tiles:
    queries = _PANELS * _PANEL_COLUMNS * _CHANNELS * 2
    return {"threads": 128 * _PANELS, "shared_bytes": queries + _BOOKKEEPING_BYTES, "blocks_per_sm": 1}


FAMILY = Family(
    name="indexer",
    template="indexer/logits/kernel.cu.j2",
    tile_struct={"uses_tma": "bool"},
    axes=(FORMAT,),
    backends=(
        Backend("hopper", sms=(90,), arch_suffix="a", derive=_hopper_resources),
        Backend("portable", sms=ALL_SMS, derive=_portable_resources),
    ),
)
