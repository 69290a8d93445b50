// The demands of the cache's operations, beyond the shared ones.
#pragma once

#define ATTNGEN_CACHE_DEMANDS(X)                                                         \
  X(kv_lens_in_rope, "kv_lens must not give positions past the RoPE tables")             \
  X(prefix_lens, "prefix_lens must leave the drafts within the request's room for keys") \
  X(accepted, "accepted must name drafts within the request's room for keys, or be -1")  \
  X(chosen, "chosen must name tokens within the request's room for keys, or be -1")      \
  X(chosen_order, "chosen must ascend, with any -1 at its end")
