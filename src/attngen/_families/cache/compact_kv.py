"""Compacts a cache to the tokens that each head keeps."""

from collections.abc import Sequence

from torch import Tensor

from attngen._core.checks import tensor_list
from attngen._core.operation import Operator
from attngen._families.cache.reference import compact_kv as reference
from attngen_families.cache.move_kv import CompactKv

_COMPACT_KV = Operator(CompactKv, on_cpu=reference.compact_kv)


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
    tensors = tensor_list("caches", caches)
    _COMPACT_KV.run({"caches": tensors, "page_table": page_table, "chosen": chosen, "kv_starts": kv_starts})
