"""DeepGEMM's logits over listed blocks of keys, which DeepSeek-V4.1's later indexers choose from.

Its metadata is a plan of the work. Here it is a copy of the ranges and lists, laid end to end.
"""

import torch
from torch import Tensor

from attngen import indexer
from attngen._core.checks import INDEX, expect, require_count, require_tensor
from attngen._families.indexer.reference.formats import unpack_pair

_Pair = tuple[Tensor, Tensor]


def get_sparse_mqa_logits_metadata(
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    num_kv_tokens: int,
    sparse_kv_block_indices: Tensor,
    qk_dtype: torch.dtype,
    sparse_block_kv: int,
    use_unaligned_ks: bool = False,
) -> Tensor:
    """Block i of a row starts at key i * `sparse_block_kv`, plus its range's start modulo that."""
    blocks = _checked_lists(
        sparse_kv_block_indices, cu_seq_len_k_start=cu_seq_len_k_start, cu_seq_len_k_end=cu_seq_len_k_end
    )
    require_count("sparse_block_kv", sparse_block_kv)
    own = blocks - (cu_seq_len_k_start // sparse_block_kv)[:, None]
    return torch.cat([own.flatten(), cu_seq_len_k_start, cu_seq_len_k_end])


def get_paged_sparse_mqa_logits_metadata(
    context_lens: Tensor,
    block_table: Tensor,
    indices: Tensor,
    page_kv: int,
    sparse_kv_block_indices: Tensor,
    qk_dtype: torch.dtype,
    sparse_block_kv: int,
) -> Tensor:
    """Each query has a length and a row of the table. `indices`, which names its request, is a speed hint."""
    lengths = require_tensor("context_lens", context_lens).flatten()
    blocks = _checked_lists(sparse_kv_block_indices, context_lens=lengths)
    expect("block_table", require_tensor("block_table", block_table), INDEX, (len(blocks), "pages"))
    return torch.cat([blocks.flatten(), lengths, block_table.flatten()])


def fp8_fp4_sparse_mqa_logits(
    q: _Pair,
    kv: _Pair,
    weights: Tensor,
    metadata: Tensor,
    num_max_sparse_blocks: int,
    sparse_block_kv: int,
    use_unaligned_ks: bool = False,
) -> Tensor:
    """`attngen.indexer.logits` with `blocks`, in bfloat16."""
    blocks, ranges = _lists_and_rest(q, metadata, num_max_sparse_blocks)
    expect("the ranges in metadata", ranges, INDEX, (2 * len(blocks),))
    starts, ends = ranges.view(2, -1)
    return indexer.logits(
        q, kv, weights, starts, ends, blocks=blocks, block_size=sparse_block_kv, out_dtype=torch.bfloat16
    )


def fp8_fp4_paged_sparse_mqa_logits(
    q: _Pair,
    kv_cache: Tensor,
    weights: Tensor,
    metadata: Tensor,
    num_max_sparse_blocks: int,
    sparse_block_kv: int,
) -> Tensor:
    """`attngen.indexer.paged_logits` with `blocks`, in bfloat16."""
    blocks, rest = _lists_and_rest(q, metadata, num_max_sparse_blocks)
    lengths, table = rest[: len(blocks)], rest[len(blocks) :]
    table = table.view(len(blocks), len(table) // max(len(blocks), 1))
    return indexer.paged_logits(
        q,
        kv_cache,
        weights,
        table,
        lengths,
        blocks=blocks,
        block_size=sparse_block_kv,
        out_dtype=torch.bfloat16,
    )


def _checked_lists(blocks: Tensor, **by_row: Tensor) -> Tensor:
    expect(
        "sparse_kv_block_indices",
        require_tensor("sparse_kv_block_indices", blocks),
        INDEX,
        ("rows", "blocks"),
    )
    for name, values in by_row.items():
        expect(name, require_tensor(name, values), INDEX, (len(blocks),))
    return blocks


def _lists_and_rest(q: _Pair, metadata: Tensor, width: int) -> _Pair:
    require_count("num_max_sparse_blocks", width)
    rows = unpack_pair("q", q)[0].shape[:1].numel()
    expect("metadata", require_tensor("metadata", metadata), INDEX, ("entries",))
    if len(metadata) < rows * (width + 2) or len(metadata) % max(rows, 1):
        raise ValueError(f"metadata must have been made by this module, for {rows} lists of {width} blocks")
    return metadata[: rows * width].view(rows, width), metadata[rows * width :]
