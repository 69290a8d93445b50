"""Moves accepted draft tokens into place."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from attngen._core.checks import tensor_list
from attngen._core.operation import Operator
from attngen._core.signatures import implemented_by
from attngen._families.cache.reference import move_kv as reference
from attngen_families.cache.move_kv import MoveKv

_MOVE_KV = Operator(MoveKv, on_cpu=reference.move_kv)


def _move_kv(
    caches: Tensor | Sequence[Tensor],
    page_table: Tensor,
    prefix_lens: Tensor,
    accepted: Tensor,
    **options: Any,
) -> None:
    tensors = tensor_list("caches", caches)
    _MOVE_KV.run(
        {
            "caches": tensors,
            "page_table": page_table,
            "prefix_lens": prefix_lens,
            "accepted": accepted,
            **options,
        }
    )


@implemented_by(_move_kv)
def move_kv(
    caches: Tensor | Sequence[Tensor],
    page_table: Tensor,
    prefix_lens: Tensor,
    accepted: Tensor,
    *,
    kv_starts: Tensor | None = None,
    kept_tokens: int | None = None,
    ring_size: int | None = None,
) -> None:
    """Closes the gaps that rejected draft tokens leave, in every layer's cache at once.

    Token `prefix_lens[b] + accepted[b, i]` of sequence b becomes its token `prefix_lens[b] + i`. All are read
    before any is written. Bytes are copied as they are, and no length is updated. A sequence with a bad
    value is reported, and none of its tokens moves.

    Args:
        caches: A tensor `[..., pages, page_size, heads, dim]` or a sequence of them: keys, values and block
            scales, in any format. Up to two leading axes may stack layers, or keys and values.
        page_table: int32 `[batch, pages]`, shared by all of them.
        prefix_lens: int32 `[batch]`. How many tokens come before each sequence's drafts.
        accepted: int32 `[batch, tokens]`, at most 1024 wide. The drafts to keep, in order, padded with -1.
        kv_starts: int32 `[batch]`. Each sequence's first slot.
        kept_tokens: How many first tokens a ring never overwrites.
        ring_size: The slots of a bounded cache.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        BadValueError: An earlier call met a bad value on the device.
        NoKernelError: The library has no kernel for the call.
    """
