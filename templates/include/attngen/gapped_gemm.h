/* The block-scaled FP8 matrix product that leaves a gap in each head of its output. */
#ifndef ATTNGEN_GAPPED_GEMM_H_
#define ATTNGEN_GAPPED_GEMM_H_

#include "attngen/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Computes a times the transpose of b. Each head of left + right columns is written as its left columns,
 * `gap` columns that stay as they are, and its right columns. With all three 0, there are no heads. */
typedef struct attngen_gapped_gemm_params {
  size_t size;
  attngen_tensor a;        /* FP8 [m, k]; k is a multiple of 16 */
  attngen_tensor a_scales; /* float32 [m, ceil(k / 128)], with any strides */
  attngen_tensor b;        /* FP8 [n, k] */
  attngen_tensor b_scales; /* float32 [ceil(n / 128) or n, ceil(k / 128)], with any strides */
  attngen_tensor out;      /* bf16 or float32 [m, n + gap * heads] */
  int64_t left, gap, right;
} attngen_gapped_gemm_params;

ATTNGEN_API attngen_status attngen_gapped_gemm(const attngen_gapped_gemm_params*, const attngen_call*);
ATTNGEN_API attngen_status attngen_gapped_gemm_plan(const attngen_gapped_gemm_params*, const attngen_call*,
                                                    attngen_plan*);

#ifdef __cplusplus
}
#endif

#endif /* ATTNGEN_GAPPED_GEMM_H_ */
