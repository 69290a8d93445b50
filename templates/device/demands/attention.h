// The demands of attention, beyond the shared ones.
#pragma once

#define ATTNGEN_ATTENTION_DEMANDS(X)                                                                     \
  X(beam, "cache_indirection must name beams of the request")                                            \
  X(beam_slot, "cache_indirection must have a column for each slot in use")                              \
  X(ring_queries, "ring_size must hold the kept tokens, the window and the request's number of queries") \
  X(invariant_queries, "max_seqlen_q must reach the request's number of queries under batch_invariant")  \
  X(mask_queries, "mask must cover the request's number of queries")                                     \
  X(mask_keys, "mask must cover the request's number of keys")                                           \
  X(mask_block, "mask.blocks must hold 0, 1 or 2")                                                       \
  X(bias_queries, "bias must cover the request's number of queries")                                     \
  X(bias_keys, "bias must cover the request's number of keys")                                           \
  X(variant_keys, "variant must have arrays that cover the request's number of keys")                    \
  X(key_blocks, "key_blocks must not list a block twice")                                                \
  X(query_key_blocks, "query_key_blocks must not list a block twice")                                    \
  X(sage_q, "sage.q must be positive")
