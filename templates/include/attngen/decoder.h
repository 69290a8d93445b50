/* A step of generation, on state that the caller owns.
 *
 * A setting is [slots] with any stride, and is off if absent. Words are int32 [slots, 2, width]: all their
 * tokens, then where each word ends, padded with -1. (5, 7) and (9) are {{5, 7, 9}, {2, 3, -1}}.
 *
 * A running request with a length, setting, token id or word list out of range is reported by its slot, and
 * finishes with ATTNGEN_FINISHED_BAD_VALUE. A bad entry of `slots` is reported by its row. */
#ifndef ATTNGEN_DECODER_H_
#define ATTNGEN_DECODER_H_

#include "attngen/core.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum attngen_finished {
  ATTNGEN_FINISHED_END_TOKEN = 1,
  ATTNGEN_FINISHED_STOP_WORD = 2,
  ATTNGEN_FINISHED_LENGTH = 4,
  ATTNGEN_FINISHED_EMPTY = 8,           /* set only by the caller */
  ATTNGEN_FINISHED_INVALID_LOGITS = 16, /* a NaN, or only -inf */
  ATTNGEN_FINISHED_BAD_VALUE = 32       /* its token is -1 from then on */
} attngen_finished;

/* Each slot's history, and what is done to its logits, in order. */
typedef struct attngen_requests {
  size_t size;
  attngen_tensor tokens;         /* int32 [slots, max_length], prompt first */
  attngen_tensor lengths;        /* int32 [slots], prompt included */
  attngen_tensor prompt_lengths; /* int32 [slots] */
  attngen_tensor slots;          /* int32 [rows]: each row's slot, or -1. If absent, row i is slot i */

  attngen_tensor embedding_bias;                                          /* as logits: [slots, vocab] */
  attngen_tensor temperature;                                             /* float32; 0: the best token */
  attngen_tensor repetition_penalty, presence_penalty, frequency_penalty; /* float32 */
  attngen_tensor min_new_tokens;                                          /* int32 */
  attngen_tensor end_tokens;                                              /* int32 [slots, n], or -1 */
  attngen_tensor no_repeat_ngram_size;                                    /* int32 */
  attngen_tensor bad_words;
  int64_t allows_virtual_tokens; /* a prompt may hold ids past the vocabulary, as in prompt tuning */
} attngen_requests;

/* Bias, temperature, penalties and bans alone. A row whose slot is -1 is not written, and one with a bad
 * value gets NaN. `out` may be the first columns of float32 logits. */
typedef struct attngen_process_logits_params {
  size_t size;
  attngen_tensor logits; /* float32, fp16 or bf16 [rows, at least vocab] */
  attngen_tensor out;    /* float32 [rows, vocab] */
  const attngen_requests* requests;
  int32_t rows_per_setting; /* for beams: this many slots share an entry of embedding_bias and all after it */
  attngen_tensor
      finished; /* optional uint8 [slots]: a slot with any bit is not checked, and a bad one is marked */
} attngen_process_logits_params;

ATTNGEN_API attngen_status attngen_process_logits(const attngen_process_logits_params* params,
                                                  const attngen_call* call);
ATTNGEN_API attngen_status attngen_process_logits_plan(const attngen_process_logits_params* params,
                                                       const attngen_call* call, attngen_plan* plan);

/* The same, then samples, appends to the requests' tokens and lengths, and finishes. A slot that
 * repeats is a bad value. */
typedef struct attngen_decoder_step_params {
  size_t size;
  attngen_tensor logits;   /* float32, fp16 or bf16 [rows, at least vocab_size] */
  attngen_tensor out;      /* int32 [rows]: the new token, pad_token, or -1 for a bad value */
  attngen_tensor finished; /* uint8 [slots]: attngen_finished bits. A slot with any is left alone */
  const attngen_requests* requests;
  int32_t vocab_size;
  int32_t pad_token;

  attngen_tensor top_k, top_p, min_p, seed; /* as in sample.h; the offset is lengths - prompt_lengths */
  attngen_tensor current_top_p;             /* float32, updated; takes the place of top_p */
  attngen_tensor top_p_decay, top_p_floor;  /* float32; these three need current_top_p */
  attngen_tensor top_p_reset_token;         /* int32; after it, current_top_p is top_p again */

  attngen_tensor stop_words;
  attngen_tensor max_lengths;   /* int32, prompt included */
  attngen_tensor log_probs;     /* float32 [slots, max_length], written at the new token's place */
  attngen_tensor cum_log_probs; /* float32, added to */
  int64_t drop_end_token;       /* an end token is written, but not counted in lengths */
} attngen_decoder_step_params;

ATTNGEN_API attngen_status attngen_decoder_step(const attngen_decoder_step_params* params,
                                                const attngen_call* call);
ATTNGEN_API attngen_status attngen_decoder_step_plan(const attngen_decoder_step_params* params,
                                                     const attngen_call* call, attngen_plan* plan);

#ifdef __cplusplus
}
#endif

#endif /* ATTNGEN_DECODER_H_ */
