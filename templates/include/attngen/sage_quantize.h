/* Quantises q, k and v, and makes the fine scales that attngen_attention takes with them. */
#ifndef ATTNGEN_SAGE_QUANTIZE_H_
#define ATTNGEN_SAGE_QUANTIZE_H_

#include "attngen/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Fields that attention also has mean the same here. Tokens that are not in use are not read, and become 0. A
 * request with a bad length or offset is reported, and its v_channel_scales are NaN.
 *
 * Token scales are [batch, heads, blocks]. In a ragged tensor each request's blocks start at its first row,
 * so its scales are [heads, tokens], which attngen_attention takes with a block of 1. */
typedef struct attngen_sage_quantize_params {
  size_t size;
  attngen_tensor q, k, v;      /* FP16 or BF16, with head sizes that are multiples of 16, up to 256 */
  attngen_tensor q_out, k_out; /* both INT8 or both FP8 */
  attngen_tensor v_out;        /* FP8 */
  attngen_tensor q_token_scales, k_token_scales; /* to be filled */
  attngen_tensor v_channel_scales;               /* to be filled: [batch, kv_heads, dim_v] */
  int32_t q_token_block, k_token_block;
  int64_t
      smooth_k; /* takes each sequence's mean key off its keys: not for softcap, sinks or score variants */
  attngen_tensor cu_seqlens_q, cu_seqlens_k, q_lens, kv_starts, kv_lens;
} attngen_sage_quantize_params;

ATTNGEN_API attngen_status attngen_sage_quantize(const attngen_sage_quantize_params* params,
                                                 const attngen_call* call);
ATTNGEN_API attngen_status attngen_sage_quantize_plan(const attngen_sage_quantize_params* params,
                                                      const attngen_call* call, attngen_plan* plan);

#ifdef __cplusplus
}
#endif

#endif /* ATTNGEN_SAGE_QUANTIZE_H_ */
