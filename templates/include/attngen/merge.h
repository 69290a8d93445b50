#ifndef ATTNGEN_MERGE_H_
#define ATTNGEN_MERGE_H_

#include "attngen/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Merging partial results ---- */

/* `...` is [batch, tokens] or [tokens]. out and softmax_out may be those of one part, and must otherwise
 * overlap none. A NaN in a part's LSE or stats makes the row NaN. */
typedef struct attngen_merge_params {
  size_t size;
  const attngen_tensor* outs;      /* in host memory; each fp16, bf16 or float32 [..., heads, dim] */
  const attngen_tensor* softmaxes; /* each one's float32 LSE [..., heads] or stats [..., heads, 2] */
  int32_t count;                   /* of each list: 1 to 16 */
  int32_t stacked;                 /* each tensor holds any number of parts, along a further first axis */
  attngen_tensor out, softmax_out;
} attngen_merge_params;

ATTNGEN_API attngen_status attngen_merge(const attngen_merge_params* params, const attngen_call* call);
ATTNGEN_API attngen_status attngen_merge_plan(const attngen_merge_params* params, const attngen_call* call,
                                              attngen_plan* plan);

#ifdef __cplusplus
}
#endif

#endif
