"""The kernel that takes tokens one at a time: decode steps and drafts, of every mixer, dtype and size."""

from attngen_families.common import portable
from attngen_families.family import Family

FAMILY = Family(
    name="linear_step",
    template="linear/step/kernel.cu.j2",
    axes=(),
    backends=(portable(threads=128, blocks_per_sm=2),),
)
