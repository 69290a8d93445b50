"""For models that choose keys by the block: the scores before `topk`, and the tokens after it."""

from typing import Any

from torch import Tensor

from attngen._core.operation import Operator
from attngen._core.signatures import implemented_by
from attngen._families.indexer.reference import key_blocks as reference
from attngen_families.indexer.key_blocks import BlockMaxima, ExpandGroups, LogitMaxima

_MAXIMA = Operator(BlockMaxima, on_cpu=reference.find_maxima)
_LOGIT_MAXIMA = Operator(LogitMaxima, on_cpu=reference.find_logit_maxima)
_EXPAND = Operator(ExpandGroups, on_cpu=reference.list_tokens)


def _block_maxima(
    q: Tensor,
    cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    block_size: int,
    max_keys: int | None = None,
    **options: Any,
) -> Tensor:
    given = {"q": q, "cache": cache, "page_table": page_table, "kv_lens": kv_lens, **options}
    given = reference.with_maxima(given | {"block_size": block_size, "max_keys": max_keys})
    _MAXIMA.run(given)
    out: Tensor = given["out"]
    return out


@implemented_by(_block_maxima)
def block_maxima(
    q: Tensor,
    cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    block_size: int,
    cu_seqlens_q: Tensor | None = None,
    max_keys: int | None = None,
    first_blocks: int = 0,
    last_blocks: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """Scores each block of keys, for each query token and head, by its largest q · k, as MiniMax-M3 does.

    It is causal: the queries are a sequence's last tokens, and each sees the keys up to its own.

    Args:
        q: float16 or bfloat16 `[batch, tokens, heads, dim]`, or `[tokens, heads, dim]` with `cu_seqlens_q`.
            `dim` is 32, 64, 96 or 128.
        cache: `[pages, page_size, 1, dim]` in q's dtype, which `compress_kv` or `mla.append` writes.
        page_table: int32 `[batch, pages]`.
        kv_lens: int32 `[batch]`. Each sequence's length, the new tokens included.
        block_size: Keys in a block. 32, 64 and 128 are fastest.
        cu_seqlens_q: int32 `[batch + 1]` offsets of ragged queries. Rows outside them are -inf, unless `out`
            is given.
        max_keys: An upper bound on `kv_lens`, which narrows the result. By default, what the table spans.
        first_blocks: So many leading blocks score +inf, which forces `topk` to pick them.
        last_blocks: Likewise, the last blocks up to the token's own.
        out: Where to write the result. Its last axis takes the place of `max_keys`.

    Returns:
        float32 `[..., heads, blocks]`. A block of which the token sees no key is -inf.

    Raises:
        ValueError: An argument is wrong. Nothing was launched.
        NoKernelError: The library has no kernel for the call.
    """


def _logit_maxima(scores: Tensor, *, block_size: int, **options: Any) -> Tensor:
    given = reference.with_logit_maxima({"scores": scores, "block_size": block_size, **options})
    _LOGIT_MAXIMA.run(given)
    out: Tensor = given["out"]
    return out


@implemented_by(_logit_maxima)
def logit_maxima(
    scores: Tensor,
    *,
    block_size: int,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    compressed: bool = False,
    first_blocks: int = 0,
    last_blocks: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """Scores each block of keys by its largest logit, as DeepSeek-V4.1 does to nominate candidates.

    Args:
        scores: float32, bfloat16 or float16 `[rows, columns]`. NaN is passed over.
        block_size: Keys in a block. A row's blocks are counted from its first key.
        starts: As in `topk`.
        ends: As in `topk`.
        compressed: As in `topk`.
        first_blocks: So many leading blocks score +inf, which forces `topk` to pick them.
        last_blocks: Likewise, the last blocks of the row's range.
        out: Where to write the result.

    Returns:
        float32 `[rows, ceil(columns / block_size)]`. A block past the row's range is -inf.

    Raises:
        ValueError: An argument is wrong. Nothing was launched.
        NoKernelError: The library has no kernel for the call.
    """


def _expand(groups: Tensor, lengths: Tensor, *, ratio: int, **options: Any) -> Tensor:
    given = reference.with_places({"chosen": groups, "lengths": lengths, "ratio": ratio, **options})
    _EXPAND.run(given)
    out: Tensor = given["out"]
    return out


@implemented_by(_expand)
def expand(
    groups: Tensor,
    lengths: Tensor,
    *,
    ratio: int,
    page_table: Tensor | None = None,
    page_size: int | None = None,
    sequences: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Lists the tokens of the groups that were chosen by pooled keys, and then those of the unfinished group.

    Args:
        groups: int32 `[rows, k]`, as `topk` gives them. One that is negative or not complete is skipped.
        lengths: int32 `[rows]`. How many tokens each row sees.
        ratio: Tokens in a group.
        page_table: As in `topk`: the results are then cache slots.
        page_size: As in `topk`.
        sequences: As in `topk`.
        out: Where to write the result.

    Returns:
        int32 `[rows, (k + 1) * ratio - 1]`, with -1 in the places that no token takes.

    Raises:
        ValueError: An argument is wrong. Nothing was launched.
        NoKernelError: The library has no kernel for the call.
    """
