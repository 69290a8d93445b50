#ifndef ATTNGEN_APPEND_KV_H_
#define ATTNGEN_APPEND_KV_H_

#include "attngen/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Writing the cache ---- */

/* `...` below is k's leading shape: [batch, tokens], or [tokens] with cu_seqlens_q or slot_mapping. Fields
 * that attention also has mean the same here. A token with a bad length, page, slot, position or scale is
 * reported and not written, and its rotated queries are NaN. What is written must overlap no other tensor. */
typedef struct attngen_append_kv_params {
  size_t size;
  attngen_tensor k, v;             /* [..., kv_heads, dim] and [..., kv_heads, dim_v] */
  attngen_tensor k_cache, v_cache; /* [pages, page_size, kv_heads, dim]: k's dtype, FP8, INT8 or FP4 */

  attngen_tensor page_table, kv_lens; /* kv_lens counts the new tokens */
  attngen_tensor slot_mapping; /* in their place, int32 or int64 [...]: page * page_size + offset, or -1 */
  attngen_tensor cu_seqlens_q, q_lens, kv_starts;
  int32_t kept_tokens, ring_size;
  attngen_tensor k_scale, v_scale, k_block_scales, v_block_scales; /* INT8 needs both scales */

  /* The rest needs rope_cos and rope_sin, which rotate k, and q if it is given. */
  attngen_tensor q, q_out;           /* [..., heads, dim]; without q_out, q is rotated in place */
  attngen_tensor rope_cos, rope_sin; /* float32 or k's dtype: [positions, rotary_dim / 2] */
  int32_t rope_interleaved;          /* pairs neighbouring channels (GPT-J), not halves (NeoX) */
  attngen_tensor positions;          /* int32 or int64 [...], or [3, ...] with sections; else by kv_lens */
  int32_t mrope_sections[3];         /* how many frequencies take each row of positions */
  int32_t mrope_interleaved;         /* the rows take turns, rather than a run each */
} attngen_append_kv_params;

ATTNGEN_API attngen_status attngen_append_kv(const attngen_append_kv_params* params,
                                             const attngen_call* call);
ATTNGEN_API attngen_status attngen_append_kv_plan(const attngen_append_kv_params* params,
                                                  const attngen_call* call, attngen_plan* plan);

/* RoPE alone, as append_kv applies it to q. It needs positions. */
typedef struct attngen_rotate_params {
  size_t size;
  attngen_tensor x, out; /* [batch, tokens, heads, dim] or [tokens, heads, dim]; without out, in place */
  attngen_tensor rope_cos, rope_sin;
  int32_t rope_interleaved;
  attngen_tensor positions;
  int32_t mrope_sections[3];
  int32_t mrope_interleaved;
} attngen_rotate_params;

ATTNGEN_API attngen_status attngen_rotate(const attngen_rotate_params* params, const attngen_call* call);
ATTNGEN_API attngen_status attngen_rotate_plan(const attngen_rotate_params* params, const attngen_call* call,
                                               attngen_plan* plan);

#ifdef __cplusplus
}
#endif

#endif
