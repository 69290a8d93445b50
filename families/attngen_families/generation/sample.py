"""Drawing a token from each row of logits."""

from typing import Annotated

from attngen_families.axes import Variant
from attngen_families.cards import resident_blocks
from attngen_families.common import ALL_SMS, number
from attngen_families.dtypes import FP32, INT32
from attngen_families.family import Backend, Family, Tiles
from attngen_families.generation.settings import BITS, COUNT, FRACTION, LOGITS, TEMPERATURE, TOP_P
from attngen_families.operation import Operation
from attngen_families.parameters import ELEMENT, In, Out, Tensor

_THREADS = 1024


def _resources(_: Tiles, fixed: Variant) -> Tiles:
    # The entry point for top-k lists is held to so few registers that only threads limit it.
    listed_blocks = resident_blocks(number(fixed, "sm"), _THREADS, shared_bytes=0)
    return {"threads": _THREADS, "shared_bytes": 0, "blocks_per_sm": 1, "listed_blocks_per_sm": listed_blocks}


# One kernel serves every dtype and filter.
FAMILY = Family(
    name="sample",
    template="generation/sample/kernel.cu.j2",
    axes=(),
    backends=(Backend("portable", ALL_SMS, derive=_resources),),
)


class Sample(Operation, name="sample"):
    """Each row_X may have any stride, and takes the place of X.

    A row with a value out of range there is reported, and gets -1 and NaN.
    """

    logits: Annotated[Tensor, In("rows vocab", LOGITS, aligned=ELEMENT)]
    out: Annotated[Tensor, Out("rows", INT32, "-1 for a row that holds a NaN or only -inf")]
    log_probs: Annotated[Tensor | None, Out("rows", FP32, "after temperature, before the filters")] = None

    temperature: Annotated[float, TEMPERATURE.number("0 picks the best token")] = 0.0
    top_k: Annotated[int, COUNT.number("0 is off")] = 0
    top_p: Annotated[float, TOP_P.number("0 is off here, but in row_top_p keeps the best token alone")] = 1.0
    min_p: Annotated[float, FRACTION.number()] = 0.0
    seed: Annotated[int, BITS.number()] = 0
    offset: Annotated[int, BITS.number("rows that share it and the seed share their random numbers")] = 0

    row_temperature: Annotated[Tensor | None, TEMPERATURE.tensor("rows", label="temperature")] = None
    row_top_k: Annotated[Tensor | None, COUNT.tensor("rows", label="top_k")] = None
    row_top_p: Annotated[Tensor | None, TOP_P.tensor("rows", label="top_p")] = None
    row_min_p: Annotated[Tensor | None, FRACTION.tensor("rows", label="min_p")] = None
    row_seed: Annotated[Tensor | None, BITS.tensor("rows", label="seed")] = None
    row_offset: Annotated[Tensor | None, BITS.tensor("rows", label="offset")] = None
