/* Filling and copying batch buffers.
 *
 * Bytes are copied as they are, from and to any view, and sizes may exceed 2^31. For a dtype that
 * attngen_dtype lacks, give the tensors any one dtype and set `element_bytes` to 1, 2, 4, 8 or 16. Slots,
 * offsets and sizes are int32 or int64. A negative slot is skipped. A slot past the buffer, or a range
 * outside its tensor, is reported and not written. Slots or ranges that meet are reported in calls of up to
 * 256. */
#ifndef ATTNGEN_BUFFERS_H_
#define ATTNGEN_BUFFERS_H_

#include "attngen/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Sets every element of buffer, or with slots those of each buffer[slots[i]]. */
typedef struct attngen_fill_params {
  size_t size;
  attngen_tensor buffer;
  attngen_tensor slots;  /* [count]; distinct, if each has a value of its own */
  attngen_tensor values; /* [count] with slots, or [] */
  uint8_t value[16];     /* without values: one element, in the first bytes */
  int32_t element_bytes;
} attngen_fill_params;

ATTNGEN_API attngen_status attngen_fill(const attngen_fill_params* params, const attngen_call* call);
ATTNGEN_API attngen_status attngen_fill_plan(const attngen_fill_params* params, const attngen_call* call,
                                             attngen_plan* plan);

/* out[i] = buffer[slots[i]]. A slot past the buffer sets every bit of its row, which is NaN or -1. */
typedef struct attngen_gather_batch_params {
  size_t size;
  attngen_tensor buffer; /* [slots, ...] */
  attngen_tensor slots;  /* [count] */
  attngen_tensor out;    /* [count, ...] */
  int32_t element_bytes;
  int64_t zeroes_skipped; /* the row of a negative slot becomes zero, rather than stay as it is */
} attngen_gather_batch_params;

ATTNGEN_API attngen_status attngen_gather_batch(const attngen_gather_batch_params* params,
                                                const attngen_call* call);
ATTNGEN_API attngen_status attngen_gather_batch_plan(const attngen_gather_batch_params* params,
                                                     const attngen_call* call, attngen_plan* plan);

/* target[target_offsets[i] + j] = source[source_offsets[i] + j] for j < sizes[i], counting elements. */
typedef struct attngen_copy_batch_params {
  size_t size;
  attngen_tensor source, target;                        /* contiguous, of any shape */
  attngen_tensor source_offsets, target_offsets, sizes; /* [count]; no written range meets another range */
  int32_t element_bytes;
} attngen_copy_batch_params;

ATTNGEN_API attngen_status attngen_copy_batch(const attngen_copy_batch_params* params,
                                              const attngen_call* call);
ATTNGEN_API attngen_status attngen_copy_batch_plan(const attngen_copy_batch_params* params,
                                                   const attngen_call* call, attngen_plan* plan);

/* out[b * beams + w] = rows[b] for each beam w. Longer rows of out, if contiguous, are written from their
 * start. */
typedef struct attngen_tile_beams_params {
  size_t size;
  attngen_tensor rows; /* [batch, ...] */
  attngen_tensor out;  /* [batch * beams, ...] */
  int32_t beams;
  int32_t first_beam_only;
  int32_t element_bytes;
} attngen_tile_beams_params;

ATTNGEN_API attngen_status attngen_tile_beams(const attngen_tile_beams_params* params,
                                              const attngen_call* call);
ATTNGEN_API attngen_status attngen_tile_beams_plan(const attngen_tile_beams_params* params,
                                                   const attngen_call* call, attngen_plan* plan);

/* out[first_slot + m, w, first_step + f] = fragments[f][m, w] */
typedef struct attngen_merge_logits_params {
  size_t size;
  attngen_tensor out;              /* [slots, beams, steps, vocab] */
  const attngen_tensor* fragments; /* in host memory; each [batch, beams, vocab] */
  int32_t count;
  int32_t first_slot, first_step;
  int32_t element_bytes;
} attngen_merge_logits_params;

ATTNGEN_API attngen_status attngen_merge_logits(const attngen_merge_logits_params* params,
                                                const attngen_call* call);
ATTNGEN_API attngen_status attngen_merge_logits_plan(const attngen_merge_logits_params* params,
                                                     const attngen_call* call, attngen_plan* plan);

#ifdef __cplusplus
}
#endif

#endif /* ATTNGEN_BUFFERS_H_ */
