// What several families demand of the values in their tensors. Each text starts with the argument's name.
#pragma once

#define ATTNGEN_SHARED_DEMANDS(X)                                                           \
  X(page_table, "page_table must name pages of the cache")                                  \
  X(kv_lens, "kv_lens must fit the request's room for keys")                                \
  X(kv_starts, "kv_starts must lie within the request's room for keys")                     \
  X(q_lens, "q_lens must not exceed the request's query rows")                              \
  X(cu_seqlens_q, "cu_seqlens_q must give each request rows of its own, within the tensor") \
  X(cu_seqlens_k, "cu_seqlens_k must give each request rows of its own, within the tensor") \
  X(slot_mapping, "slot_mapping must name slots of the cache")                              \
  X(positions, "positions must name rows of the RoPE tables")                               \
  X(q_scale, "q_scale must be positive and finite")                                         \
  X(k_scale, "k_scale must be positive and finite")                                         \
  X(v_scale, "v_scale must be positive and finite")                                         \
  X(out_scale, "out_scale must be positive and finite")
