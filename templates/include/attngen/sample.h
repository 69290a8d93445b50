/* Drawing a token from each row of logits. */
#ifndef ATTNGEN_SAMPLE_H_
#define ATTNGEN_SAMPLE_H_

#include "attngen/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Each row_X is [rows], of X's type and with any stride, and takes the place of X. A row with a value out of
 * range there is reported, and gets -1 and NaN. */
typedef struct attngen_sample_params {
  size_t size;
  attngen_tensor logits;    /* float32, fp16 or bf16 [rows, vocab] */
  attngen_tensor out;       /* int32 [rows]; -1 for a row that holds a NaN or only -inf */
  attngen_tensor log_probs; /* float32 [rows]: after temperature, before the filters */

  float temperature; /* zero: no sampling, but the best token */
  int32_t top_k;
  float top_p; /* zero is off here, while in row_top_p it keeps the best token alone */
  float min_p;
  uint64_t seed, offset; /* rows that share both share their random numbers */
  attngen_tensor row_temperature, row_top_k, row_top_p, row_min_p;
  attngen_tensor row_seed, row_offset; /* int64 */
} attngen_sample_params;

ATTNGEN_API attngen_status attngen_sample(const attngen_sample_params* params, const attngen_call* call);
ATTNGEN_API attngen_status attngen_sample_plan(const attngen_sample_params* params, const attngen_call* call,
                                               attngen_plan* plan);

#ifdef __cplusplus
}
#endif

#endif /* ATTNGEN_SAMPLE_H_ */
