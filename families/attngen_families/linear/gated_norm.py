"""The RMS norm after a mixer. With rms(y) = y / sqrt(mean of y's squares + eps), over each group of channels:

out = rms(x) * weight * silu(gate), or with gates_first, rms(x * silu(gate)) * weight
"""

from typing import Annotated

from attngen_families.common import portable
from attngen_families.dtypes import REAL, like
from attngen_families.family import Family
from attngen_families.operation import Operation
from attngen_families.parameters import Flag, In, Int, Out, Real, Tensor, needs

FAMILY = Family(
    name="gated_norm",
    template="linear/norm/kernel.cu.j2",
    axes=(),
    backends=(portable(threads=1024),),
)

_ROWS = ("rows channels", "tokens heads channels", "batch tokens heads channels")


class GatedNorm(Operation, name="gated_norm"):
    """gate and out have the shape of x."""

    x: Annotated[Tensor, In(_ROWS, REAL)]
    gate: Annotated[Tensor | None, In(_ROWS, REAL)] = None
    weight: Annotated[Tensor | None, In("channels", REAL)] = None
    out: Annotated[Tensor, Out(_ROWS, like("x"), may_be=("x", "gate"))]

    eps: Annotated[float, Real(least=0)]
    group_size: Annotated[
        int | None, Int("how many channels share a mean; by default all", least=1, tells_none=True)
    ] = None
    gates_first: Annotated[bool, Flag("the gate comes before the norm")] = False
    uses_sigmoid: Annotated[bool, Flag("in place of silu", label="activation='sigmoid'")] = False

    rules = needs("gates_first uses_sigmoid", "gate")
