"""Joins attention results over disjoint sets of keys."""

from typing import Annotated

from attngen_families.attention.attention import FLOATS
from attngen_families.common import portable
from attngen_families.dtypes import REAL
from attngen_families.family import Family
from attngen_families.operation import Operation
from attngen_families.parameters import Count, Flag, In, Out, Tensor

# One kernel serves every dtype and head size.
FAMILY = Family(
    name="merge",
    template="attention/merge/kernel.cu.j2",
    axes=(),
    backends=(portable(threads=128, blocks_per_sm=6),),
)


class Merge(Operation, name="merge"):
    """`...` is [batch, tokens] or [tokens].

    out and softmax_out may be those of one part, and must otherwise overlap none. A NaN in a part's LSE or
    stats makes the row NaN.
    """

    outs: Annotated[list[Tensor], In((), REAL, "each [..., heads, dim]")]
    softmaxes: Annotated[list[Tensor], In((), FLOATS, "each one's LSE [..., heads] or stats [..., heads, 2]")]
    count: Annotated[int, Count("of each list: 1 to 16", of=("outs", "softmaxes"))]
    stacked: Annotated[bool, Flag("each tensor holds any number of parts, along a further first axis")] = (
        False
    )
    out: Annotated[Tensor, Out(doc="like a part, in any of their dtypes", aligned=16)]
    softmax_out: Annotated[Tensor, Out(doc="like a part's")]
