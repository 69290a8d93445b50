#ifndef ATTNGEN_INDEX_CACHE_H_
#define ATTNGEN_INDEX_CACHE_H_

#include "attngen/core.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct attngen_indexer_quantize_params {
  size_t size;
  attngen_tensor x;              /* float16, bfloat16 or float32 [..., dim], with one to three leading axes */
  attngen_tensor values, scales; /* written; their dtypes choose the format */
} attngen_indexer_quantize_params;

ATTNGEN_API attngen_status attngen_indexer_quantize(const attngen_indexer_quantize_params*,
                                                    const attngen_call*);
ATTNGEN_API attngen_status attngen_indexer_quantize_plan(const attngen_indexer_quantize_params*,
                                                         const attngen_call*, attngen_plan*);

/* Quantises new keys into a cache. They are placed as by attngen_append_kv. */
typedef struct attngen_indexer_append_params {
  size_t size;
  attngen_tensor k;     /* [batch, tokens, dim], or [tokens, dim] with cu_seqlens_q or slot_mapping */
  attngen_tensor cache; /* its last axis chooses the format */
  attngen_tensor page_table, kv_lens;
  attngen_tensor slot_mapping; /* in place of those two */
  attngen_tensor cu_seqlens_q;
} attngen_indexer_append_params;

ATTNGEN_API attngen_status attngen_indexer_append(const attngen_indexer_append_params*, const attngen_call*);
ATTNGEN_API attngen_status attngen_indexer_append_plan(const attngen_indexer_append_params*,
                                                       const attngen_call*, attngen_plan*);

/* Packs each sequence's first keys. Rows outside cu_seqlens_k become zero. A key that a bad value leaves
 * without a slot gets a scale whose bits are all set, which is NaN in both formats. */
typedef struct attngen_indexer_gather_params {
  size_t size;
  attngen_tensor cache, page_table;
  attngen_tensor cu_seqlens_k;   /* [batch + 1] */
  attngen_tensor values, scales; /* written: [tokens, dim] and [tokens] */
} attngen_indexer_gather_params;

ATTNGEN_API attngen_status attngen_indexer_gather(const attngen_indexer_gather_params*, const attngen_call*);
ATTNGEN_API attngen_status attngen_indexer_gather_plan(const attngen_indexer_gather_params*,
                                                       const attngen_call*, attngen_plan*);

#ifdef __cplusplus
}
#endif

#endif
