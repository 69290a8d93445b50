"""The block-scaled FP8 matrix product that leaves a gap in each head of its output."""

from typing import Annotated

from attngen_families.common import portable
from attngen_families.dtypes import BF16, CPU_FP64, FP8, FP32
from attngen_families.family import Backend, Family
from attngen_families.operation import Operation
from attngen_families.parameters import ELEMENT, In, Int, Out, Tensor

# templates/indexer/gapped_gemm/hopper_tiles.cuh explains them. No mix of these outgrows shared memory.
_USUAL = {"b_stages": 5, "pair_stages": 3, "scale_run": 8, "strips": 8}
_CHOICES = {"b_stages": (3, 4, 5), "pair_stages": (2, 3), "scale_run": (4, 8, 16), "strips": (2, 4, 8, 16)}
_HOPPER_LAUNCH = {"threads": 512, "shared_bytes": 227 * 1024, "blocks_per_sm": 1}

FAMILY = Family(
    name="gapped_gemm",
    template="indexer/gapped_gemm/kernel.cu.j2",
    axes=(),
    backends=(
        Backend(
            "hopper",
            sms=(90,),
            arch_suffix="a",
            derive=lambda tuned, _: {**_USUAL, **tuned, **_HOPPER_LAUNCH},
            tile_fields=tuple(_USUAL),
            tile_choices=lambda *_: _CHOICES,
        ),
        portable(threads=256, shared_bytes=64 * 1024),
    ),
)

_SPLIT = Int(c_type="int64_t", least=0, label="head_splits")


class GappedGemm(Operation, name="gapped_gemm"):
    """Computes a times the transpose of b. Scales may have any strides, and their counts are rounded up.

    Each head of left + right columns is written as its left columns, `gap` columns that stay as they are, and
    its right columns. With all three 0, there are no heads.
    """

    a: Annotated[Tensor, In("m k", FP8, "k is a multiple of 16", aligned=16)]
    a_scales: Annotated[Tensor, In("m ~k/128", FP32)]
    b: Annotated[Tensor, In("n k", FP8, aligned=16)]
    b_scales: Annotated[Tensor, In(("~n/128 ~k/128", "n ~k/128"), FP32)]
    out: Annotated[Tensor, Out("m ~n+gap*heads", BF16 + FP32 + CPU_FP64, aligned=ELEMENT)]
    left: Annotated[int, _SPLIT] = 0
    gap: Annotated[int, _SPLIT] = 0
    right: Annotated[int, _SPLIT] = 0
