/* Picks the highest scores of each row, exactly. */
#ifndef ATTNGEN_TOPK_H_
#define ATTNGEN_TOPK_H_

#include "attngen.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A row of `out` lists the chosen keys in ascending order, and then -1. Of equal scores the lower key wins.
 * NaN and -inf are never chosen. A row that chooses a token without a slot is reported, and is all -1.
 * Indices are int32. */
typedef struct attngen_topk_params {
  size_t size;
  attngen_tensor scores; /* float32, bf16 or fp16 [rows, columns] */
  attngen_tensor out;    /* [rows, k] */
  attngen_tensor counts; /* optional [rows]: receives how many keys each row chose */

  attngen_tensor starts, ends; /* each optional [rows]: row i ranges over starts[i] <= j < ends[i] */

  attngen_tensor page_table; /* optional [batch, pages]: key j is reported as the slot of token j - start */
  attngen_tensor sequences;  /* optional [rows]: each row's row of page_table; else i / (rows / batch) */
  int32_t page_size;

  int32_t compressed; /* column 0 holds key starts[i] */
  int64_t relative;   /* key j is reported as j - start */

  int64_t first_request; /* is added to the row that a report names, where a batch is taken in parts */
} attngen_topk_params;

ATTNGEN_API attngen_status attngen_topk(const attngen_topk_params*, const attngen_call*);
ATTNGEN_API attngen_status attngen_topk_plan(const attngen_topk_params*, const attngen_call*, attngen_plan*);

#ifdef __cplusplus
}
#endif

#endif /* ATTNGEN_TOPK_H_ */
