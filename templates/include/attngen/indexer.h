/* The logits of DeepSeek's sparse-attention indexer, and its cache:
 *
 *   logit(i, j) = sum over heads h of weights[i, h] * max(0, q[i, h] . k[j])
 *
 * `dim` is 32, 64, 96 or 128, and there are at most 64 heads. A row of channels is stored in one of two
 * formats:
 *
 *   FP8: ATTNGEN_FP8_E4M3 [..., dim], with a float32 scale [...].
 *   FP4: ATTNGEN_FP4_E2M1_X2 or ATTNGEN_INT8 [..., dim / 2], with int32 [...]. Byte g of that, e, scales
 *        channels 32 g to 32 g + 31 by 2^(e - 127).
 *
 * A cache is ATTNGEN_UINT8 [pages, page_size, 1, bytes of a row + 4], with a page size that is a multiple
 * of 16. A page holds all its rows, and then all their scales. */
#ifndef ATTNGEN_INDEXER_H_
#define ATTNGEN_INDEXER_H_

#include "attngen/core.h"
#include "attngen/index_cache.h"

#ifdef __cplusplus
extern "C" {
#endif

/* `...` is [queries] with packed keys, and [batch, next_n] with a cache. Indices are int32. */
typedef struct attngen_indexer_logits_params {
  size_t size;
  attngen_tensor q;        /* [..., heads, dim] */
  attngen_tensor q_scales; /* [..., heads]; FP8 may do without */
  attngen_tensor weights;  /* float32 or bfloat16 [..., heads] or [queries, heads] */
  attngen_tensor out;      /* float32 or bfloat16 [queries, columns] */
  int32_t clean;           /* write -inf outside each row's range, rather than nothing */

  attngen_tensor k, k_scales;  /* packed keys: [keys, dim] and [keys] */
  attngen_tensor starts, ends; /* [queries]: each row's range of them */
  int32_t compressed;          /* column 0 is a row's first key, rather than key 0 */

  attngen_tensor cache;      /* in place of the packed keys */
  attngen_tensor page_table; /* [batch, pages] */
  attngen_tensor kv_lens;    /* [batch, next_n], or [batch]: those of each sequence's last query */
  attngen_tensor indices;  /* [batch], with a next_n of 1: neighbours with equal values have the same pages */
  attngen_tensor schedule; /* from attngen_indexer_schedule; it affects only the speed */

  int32_t whole_ranges;  /* a range that does not fit the columns is a bad value, rather than cut short */
  int32_t first_request; /* is added to the request of each report, where a batch is taken in parts */
} attngen_indexer_logits_params;

ATTNGEN_API attngen_status attngen_indexer_logits(const attngen_indexer_logits_params*, const attngen_call*);
ATTNGEN_API attngen_status attngen_indexer_logits_plan(const attngen_indexer_logits_params*,
                                                       const attngen_call*, attngen_plan*);

/* Shares the keys of a paged call among thread blocks, best one for each multiprocessor. */
typedef struct attngen_indexer_schedule_params {
  size_t size;
  attngen_tensor kv_lens, indices; /* as above */
  attngen_tensor out;              /* int32 [blocks + 1, 2] */
  int32_t next_n;
} attngen_indexer_schedule_params;

ATTNGEN_API attngen_status attngen_indexer_schedule(const attngen_indexer_schedule_params*,
                                                    const attngen_call*);
ATTNGEN_API attngen_status attngen_indexer_schedule_plan(const attngen_indexer_schedule_params*,
                                                         const attngen_call*, attngen_plan*);

#ifdef __cplusplus
}
#endif

#endif /* ATTNGEN_INDEXER_H_ */
