"""What the indexer's kernels demand of the values in their tensors, beyond the shared demands."""

DEMANDS = {
    "index_max_keys": "max_keys must reach each query's number of keys",
    "index_runs": "indices must be equal only for neighbours that have the same pages",
    "index_gathered_keys": "cu_seqlens_k must give no request more keys than the page table spans",
    "topk_sequences": "sequences must name rows of page_table",
    "topk_token": "page_table must have an entry for each chosen token",
}
