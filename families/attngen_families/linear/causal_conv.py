"""The short convolution before a mixer. For each channel, with x[t] from the state where t is negative:

out[t] = silu(bias + sum over j of weight[j] * x[t - (width - 1) + j])
"""

from typing import Annotated

from attngen_families.common import portable
from attngen_families.dtypes import ACTIVATIONS, REAL, like
from attngen_families.family import Family
from attngen_families.linear.linear_batch import BATCH_RULES, TOKENS, LinearBatch
from attngen_families.operation import Operation
from attngen_families.parameters import Flag, In, Nested, Out, Tensor, excludes, needs

FAMILY = Family(
    name="causal_conv",
    template="linear/conv/kernel.cu.j2",
    axes=(),
    backends=(portable(threads=128, blocks_per_sm=4),),
)

WIDTHS = range(2, 5)


class CausalConv(Operation, name="causal_conv"):
    """A state is the last width - 1 inputs, oldest first, in the first columns of a slot.

    With keeps_drafts, or with accepted but no draft_slots, a slot gets the last width - 2 earlier inputs and
    then all the new ones, so that the state after token t starts at column t. accepted then reads from column
    accepted - 1, or from column 0 if it is 0.
    """

    x: Annotated[Tensor, In("... channels", ACTIVATIONS)]
    weight: Annotated[Tensor, In("channels width", REAL, "of a width from 2 to 4")]
    bias: Annotated[Tensor | None, In("channels", REAL)] = None
    out: Annotated[Tensor, Out("... channels", like("x"))]

    state: Annotated[Tensor | None, Out("pool columns channels", REAL, "updated in place")] = None
    initial_state: Annotated[Tensor | None, In("initial_pool initial_columns channels", REAL)] = None
    batch: Annotated[LinearBatch | None, Nested()] = None

    keeps_drafts: Annotated[bool, Flag("a slot gets all of its request's inputs")] = False
    skips_activation: Annotated[bool, Flag("there is no silu", label="activation=None")] = False

    groups = TOKENS
    checked_first = ("x", "cu_seqlens")
    writes_caches = True
    rules = (
        *BATCH_RULES,
        *needs("accepted keeps_drafts", "state"),
        *excludes("keeps_drafts", "draft_slots", "checkpoint_slots"),
    )
