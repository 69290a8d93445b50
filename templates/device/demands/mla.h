// The demands of MLA, beyond the shared ones.
#pragma once

#define ATTNGEN_MLA_DEMANDS(X)                                                             \
  X(mla_cache_scale, "cache_scale must be positive and finite")                            \
  X(mla_counts, "counts must not exceed the length of a row of indices")                   \
  X(mla_extra_counts, "extra_counts must not exceed the length of a row of extra_indices") \
  X(mla_max_seqlen_q, "max_seqlen_q must be at least the request's number of queries")     \
  X(mla_new_tokens, "kv_lens must count the request's new tokens")                         \
  X(mla_max_prefix_tokens, "max_prefix_tokens must be at least the sum of the prefixes' lengths")
