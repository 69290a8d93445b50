"""Compacts a cache to the tokens that each head keeps."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from attngen._core.checks import tensor_list
from attngen._core.old_operation import Operation
from attngen._families.cache.reference import compact_kv as reference


class _Arguments(NamedTuple):
    """In the order of templates/binding/move_kv.cpp."""

    caches: list[Tensor]
    page_table: Tensor
    chosen: Tensor
    kv_starts: Tensor | None


def compact_kv(
    caches: Tensor | Sequence[Tensor], page_table: Tensor, chosen: Tensor, *, kv_starts: Tensor | None = None
) -> None:
    """Moves the tokens that each head keeps to the front of their sequence, in place.

    Token `chosen[b, h, i]` of sequence b and head h becomes its token i. Bytes are copied as they are, and
    no length is updated. A list with a bad value is reported, and moves nothing.

    Args:
        caches: As in `move_kv`, all with the same number of heads.
        page_table: int32 `[batch, pages]`, shared by all of them.
        chosen: int32 `[batch, heads or 1, tokens]`. Each list ascends strictly, and is padded with -1.
        kv_starts: int32 `[batch]`. Each sequence's first slot.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        BadValueError: An earlier call met a bad value on the device.
        NoKernelError: The library has no kernel for the call.
    """
    _COMPACT_KV.run(_Arguments(tensor_list("caches", caches), page_table, chosen, kv_starts))


_COMPACT_KV = Operation(
    "compact_kv",
    _Arguments,
    writes=("caches",),
    writes_caches=True,
    on_cpu=lambda arguments: reference.compact_kv(**arguments._asdict()),
)
