"""Finds the requests of a batch that start with the same pages, so that those are read once."""

from typing import Annotated

from attngen_families.common import portable
from attngen_families.dtypes import INT32
from attngen_families.family import Family
from attngen_families.operation import Operation
from attngen_families.parameters import ELEMENT, Int, Out, Tensor, indices

FAMILY = Family(
    name="shared_prefixes",
    template="attention/shared/kernel.cu.j2",
    axes=(),
    backends=(portable(threads=256),),
)


class FindSharedPrefixes(Operation, name="find_shared_prefixes"):
    """One result serves every layer of a step that has this page table.

    One that was made for other pages, or that holds anything else, costs time but gives the right result.
    """

    page_table: Annotated[Tensor, indices("batch ~pages")]
    kv_lens: Annotated[Tensor, indices("batch")]
    out: Annotated[
        Tensor, Out("batch 2", INT32, "each request's group and shared keys, or -1 and 0", aligned=ELEMENT)
    ]
    page_size: Annotated[int, Int(least=1)]
