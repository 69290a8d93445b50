/* Multi-head latent attention: every head attends the same rows of a cache. A row is `latent_dim` channels,
 * which are both key and value, and then `rope_dim` channels that are key only. */
#ifndef ATTNGEN_MLA_H_
#define ATTNGEN_MLA_H_

#include "attngen/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* `...` is q's leading shape: [batch, tokens], or [tokens] with cu_seqlens_q or indices. `width` is
 * latent_dim + rope_dim. A call has either page_table and kv_lens, or indices. Indices are int32. */
typedef struct attngen_mla_params {
  size_t size;
  attngen_tensor q;          /* [..., heads, width], or [..., heads, latent_dim] with q_rope */
  attngen_tensor q_rope;     /* [..., heads, rope_dim] */
  attngen_tensor cache;      /* [pages, page_size, 1, width] of q's dtype or FP8, or uint8 [.., .., 1, 656]:
                                512 FP8, a float32 scale for each 128 of them, and 64 bf16 */
  attngen_tensor cache_rope; /* [pages, page_size, 1, rope_dim]; cache then has latent_dim channels */
  attngen_tensor out;        /* [..., heads, latent_dim], which decides latent_dim */
  attngen_tensor lse;        /* float32 [..., heads] */
  attngen_tensor stats;      /* float32 [..., heads, 2]: the row maximum and the sum; excludes lse */

  float scale;                 /* positive */
  attngen_tensor cache_scale;  /* FP8 caches: one float32; real = stored * scale */
  attngen_tensor sinks;        /* float32 [heads] */
  int32_t softmax_omits_sinks; /* lse and stats count the keys alone */

  attngen_tensor page_table; /* [batch, pages] */
  attngen_tensor kv_lens;    /* [batch]: the number of keys, new tokens included */
  int32_t causal;
  attngen_tensor schedule;     /* from attngen_mla_schedule; without it, the call makes its own */
  attngen_tensor cu_seqlens_q; /* [batch + 1] */
  int32_t max_seqlen_q;        /* for ragged queries; a longer request is a bad value */

  /* Each query attends the slots that it lists: page * page_size + offset. One that is outside the cache,
   * such as -1, is skipped. Here a cache may also be flat: [slots, 1, width]. */
  attngen_tensor indices; /* [..., n] */
  attngen_tensor counts;  /* [...]: how many leading indices count */
  /* A second pool in the format of the first, which joins the same softmax. */
  attngen_tensor extra_cache, extra_indices, extra_counts;

  /* Ragged rows that belong to no request are left unwritten, unless these are set. Then out gets zeros
   * there, and lse or stats what a query gets that sees no key. */
  int32_t clears_out, clears_softmax;
} attngen_mla_params;

ATTNGEN_API attngen_status attngen_mla(const attngen_mla_params* params, const attngen_call* call);
ATTNGEN_API attngen_status attngen_mla_plan(const attngen_mla_params* params, const attngen_call* call,
                                            attngen_plan* plan);

/* Lays the requests end to end, so that attngen_mla can share their keys evenly among the multiprocessors.
 * It depends on the lengths alone, so one schedule serves every layer of a step. One that was made for other
 * lengths, or that holds anything else, costs time but gives the right result. */
typedef struct attngen_mla_schedule_params {
  size_t size;
  attngen_tensor kv_lens;  /* [batch] */
  attngen_tensor schedule; /* written: int32 [batch + 1] */
} attngen_mla_schedule_params;

ATTNGEN_API attngen_status attngen_mla_schedule(const attngen_mla_schedule_params* params,
                                                const attngen_call* call);
ATTNGEN_API attngen_status attngen_mla_schedule_plan(const attngen_mla_schedule_params* params,
                                                     const attngen_call* call, attngen_plan* plan);

#ifdef __cplusplus
}
#endif

#endif /* ATTNGEN_MLA_H_ */
