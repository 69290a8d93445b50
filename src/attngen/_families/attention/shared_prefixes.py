"""Finds the requests of a batch whose first pages are the same."""

import torch
from torch import Tensor

from attngen._core.operation import Operator
from attngen._families.attention.reference import shared_prefixes as reference
from attngen_families.attention.shared_prefixes import FindSharedPrefixes

_FIND = Operator(FindSharedPrefixes, reference.find_shared_prefixes)


def find_shared_prefixes(
    page_table: Tensor, kv_lens: Tensor, *, page_size: int, out: Tensor | None = None
) -> Tensor:
    """Groups the requests that start with the same pages, so that decode reads those once for each group.

    Call it once a step, and give the result to every layer as `shared_prefixes`. One that was made for other
    pages, or that holds anything else, costs time but gives the right result.

    Args:
        page_table: int32 `[batch, pages]`, as in `paged_attention`.
        kv_lens: int32 `[batch]`, likewise.
        page_size: The tokens in a page.
        out: Where to write the result.

    Returns:
        int32 `[batch, 2]`: a number for each request's group, and the keys that it shares; or -1 and 0.
        Groups share at least 256 keys, and a batch of over 1,024 requests has none.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        BadValueError: An earlier call met a bad value on the device.
        NoKernelError: The library has no kernel for the call.
    """
    result = reference.result_for(kv_lens, out)
    _FIND.run({"page_table": page_table, "kv_lens": kv_lens, "out": result, "page_size": page_size})
    return result


def is_built(sm: int, device: int) -> bool:
    """Whether the library has the kernel for that SM or, if it is 0, for that GPU."""
    table, lengths, out = (torch.empty(s, dtype=torch.int32, device="meta") for s in [(1, 1), (1,), (1, 2)])
    return _FIND.has_kernels(
        {"page_table": table, "kv_lens": lengths, "out": out, "page_size": 1}, sm, device
    )
