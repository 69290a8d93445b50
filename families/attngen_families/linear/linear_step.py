"""The kernel that takes tokens one at a time: decode steps and drafts, of every mixer, dtype and size."""

from attngen_families.axes import Variant
from attngen_families.common import ALL_SMS, number
from attngen_families.family import Backend, Family, Tiles

# How many blocks of each entry point the compiler must leave registers for, on one multiprocessor.
_CHOICES = {"draft_blocks": (2, 3, 4), "decode_blocks": (3, 4, 5, 6), "ragged_blocks": (3, 4, 5)}


def _resources(tuned: Tiles, fixed: Variant) -> Tiles:
    sm = number(fixed, "sm")  # others than 90 need more registers for the same code
    usual = {"draft_blocks": 3 if sm >= 90 else 2, "decode_blocks": 5, "ragged_blocks": 4 if sm == 90 else 3}
    return {**usual, **tuned, "threads": 128, "shared_bytes": 0, "blocks_per_sm": 2}


FAMILY = Family(
    name="linear_step",
    template="linear/step/kernel.cu.j2",
    axes=(),
    backends=(
        Backend(
            "portable", ALL_SMS, _resources, tile_fields=tuple(_CHOICES), tile_choices=lambda *_: _CHOICES
        ),
    ),
)
