"""The gradients of a merge."""

from typing import Annotated

from attngen_families.attention.attention import FLOATS
from attngen_families.common import portable
from attngen_families.dtypes import REAL
from attngen_families.family import Family
from attngen_families.operation import Operation
from attngen_families.parameters import Count, Flag, In, Out, Tensor

# One kernel serves every dtype and head size.
FAMILY = Family(
    name="merge_gradients",
    template="attention/merge/gradients.cu.j2",
    axes=(),
    backends=(portable(threads=128, blocks_per_sm=6),),
)

_LISTS = ("outs", "lses", "grad_outs", "grad_lses")


class MergeBackward(Operation, name="merge_backward"):
    """Takes the parts of a merge, and the gradients of its results. `...` is [batch, tokens] or [tokens].

    Every element of each gradient is written. A part that saw no key gets 0.
    """

    outs: Annotated[list[Tensor], In((), REAL, "each [..., heads, dim]")]
    lses: Annotated[list[Tensor], In((), FLOATS, "each [..., heads]")]
    grad_outs: Annotated[list[Tensor], Out(doc="each like its part of outs, in any of their dtypes")]
    grad_lses: Annotated[list[Tensor], Out(doc="each like its part of lses")]
    count: Annotated[int, Count("of each list: 1 to 16", of=_LISTS)]
    stacked: Annotated[bool, Flag("as in merge")] = False
    grad_out: Annotated[Tensor, In(("tokens heads dim", "batch tokens heads dim"), REAL, aligned=16)]
    grad_lse: Annotated[Tensor | None, In(("tokens heads", "batch tokens heads"), FLOATS)] = None
