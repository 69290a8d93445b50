#ifndef ATTNGEN_MOVE_KV_H_
#define ATTNGEN_MOVE_KV_H_

#include "attngen/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* In every cache, token prefix_lens[b] + accepted[b, i] of sequence b becomes its token prefix_lens[b] + i.
 * A sequence with a bad value is reported, and none of its tokens moves. */
typedef struct attngen_move_kv_params {
  size_t size;
  const attngen_tensor* caches; /* in host memory; each [..., pages, page_size, heads, dim] */
  int32_t count;
  attngen_tensor page_table;  /* [batch, pages] */
  attngen_tensor prefix_lens; /* [batch] */
  attngen_tensor accepted;    /* [batch, at most 1024]; -1 moves nothing */
  attngen_tensor kv_starts;
  int32_t kept_tokens, ring_size;
} attngen_move_kv_params;

ATTNGEN_API attngen_status attngen_move_kv(const attngen_move_kv_params* params, const attngen_call* call);
ATTNGEN_API attngen_status attngen_move_kv_plan(const attngen_move_kv_params* params,
                                                const attngen_call* call, attngen_plan* plan);

/* In every cache, token chosen[b, h, i] of sequence b and head h becomes its token i. A list with a bad
 * value is reported, and moves nothing. */
typedef struct attngen_compact_kv_params {
  size_t size;
  const attngen_tensor* caches; /* in host memory; each [..., pages, page_size, heads, dim] */
  int32_t count;
  attngen_tensor page_table; /* [batch, pages] */
  attngen_tensor chosen;     /* [batch, heads or 1, tokens]; ascending, then padded with -1 */
  attngen_tensor kv_starts;
} attngen_compact_kv_params;

ATTNGEN_API attngen_status attngen_compact_kv(const attngen_compact_kv_params* params,
                                              const attngen_call* call);
ATTNGEN_API attngen_status attngen_compact_kv_plan(const attngen_compact_kv_params* params,
                                                   const attngen_call* call, attngen_plan* plan);

#ifdef __cplusplus
}
#endif

#endif
