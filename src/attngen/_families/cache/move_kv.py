"""Moves accepted draft tokens into place."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from attngen._core.checks import tensor_list
from attngen._core.old_operation import Operation
from attngen._families.cache.reference import move_kv as reference


class _Arguments(NamedTuple):
    """In the order of templates/binding/move_kv.cpp."""

    caches: list[Tensor]
    page_table: Tensor
    prefix_lens: Tensor
    accepted: Tensor
    kv_starts: Tensor | None
    kept_tokens: int | None
    ring_size: int | None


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
    tensors = tensor_list("caches", caches)
    _MOVE_KV.run(_Arguments(tensors, page_table, prefix_lens, accepted, kv_starts, kept_tokens, ring_size))


_MOVE_KV = Operation(
    "move_kv",
    _Arguments,
    writes=("caches",),
    writes_caches=True,
    on_cpu=lambda arguments: reference.move_kv(**arguments._asdict()),
)
