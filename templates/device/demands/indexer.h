// The demands of the indexer, beyond the shared ones.
#pragma once

#define ATTNGEN_INDEXER_DEMANDS(X)                                                                \
  X(index_max_keys, "max_keys must reach each query's number of keys")                            \
  X(index_runs, "indices must be equal only for neighbours that have the same pages")             \
  X(index_gathered_keys, "cu_seqlens_k must give no request more keys than the page table spans") \
  X(topk_sequences, "sequences must name rows of page_table")                                     \
  X(topk_token, "page_table must have an entry for each chosen token")
