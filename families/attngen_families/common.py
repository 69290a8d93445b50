"""Axes and limits that many families share."""

from attngen_families.axes import Axis, Variant
from attngen_families.cards import CARDS
from attngen_families.family import Backend

ALL_SMS = tuple(CARDS)

DTYPE = Axis(
    "dtype",
    ("fp16", "bf16"),
    compiled=True,
    cpp_type="Dtype",
    label="{value}",
    aliases={"float16": "fp16", "f16": "fp16", "half": "fp16", "torch.float16": "fp16"}
    | {"bfloat16": "bf16", "torch.bfloat16": "bf16"},
)
KV_DTYPE = Axis(
    "kv_dtype",
    ("same", "fp8", "int8", "nvfp4"),
    default=("same",),
    compiled=True,
    cpp_type="KvDtype",
    label="kv_{value}",
    aliases={"auto": "same", "torch.int8": "int8", "fp4": "nvfp4", "e2m1": "nvfp4"}
    | dict.fromkeys(("e4m3", "fp8_e4m3", "float8_e4m3fn", "torch.float8_e4m3fn"), "fp8"),
)


def number(fixed: Variant, axis: str) -> int:
    value = fixed[axis]
    assert isinstance(value, int)
    return value


def portable(*, threads: int, shared_bytes: int = 0, blocks_per_sm: int = 1) -> Backend:
    """The back end of a family that has one launch shape, and so no tile table."""
    tiles = {"threads": threads, "shared_bytes": shared_bytes, "blocks_per_sm": blocks_per_sm}
    return Backend("portable", ALL_SMS, derive=lambda *_: tiles)
