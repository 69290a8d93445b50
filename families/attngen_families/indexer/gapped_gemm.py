"""The block-scaled FP8 matrix product that leaves a gap in each head of its output."""

from attngen_families.common import portable
from attngen_families.family import Backend, Family

_HOPPER_TILES = {"threads": 512, "shared_bytes": 227 * 1024, "blocks_per_sm": 1}

FAMILY = Family(
    name="gapped_gemm",
    template="indexer/gapped_gemm/kernel.cu.j2",
    axes=(),
    backends=(
        Backend("hopper", sms=(90,), arch_suffix="a", derive=lambda *_: _HOPPER_TILES),
        portable(threads=256, shared_bytes=64 * 1024),
    ),
)
