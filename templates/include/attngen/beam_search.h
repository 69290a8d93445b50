/* Beam search, with up to 64 beams. The caller owns all state, and each request has a slot in it.
 *
 * Scores and log-probabilities are float32, flags uint8, and all else int32. Tensors may have any strides,
 * but logits and tokens need a last stride of 1. Penalties and bans come before, from attngen_process_logits.
 *
 * A request with a bad value is reported by its slot, and gets tokens and parents of -1, and NaN. Each
 * operation takes the step's `finished`, optional in the others, to pass that on as
 * ATTNGEN_FINISHED_BAD_VALUE.
 */
#ifndef ATTNGEN_BEAM_SEARCH_H_
#define ATTNGEN_BEAM_SEARCH_H_

#include "attngen/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Sequences of tokens, a number of them for each slot. */
typedef struct attngen_sequences {
  attngen_tensor tokens;        /* [slots, count, max_length], prompt first */
  attngen_tensor lengths;       /* [slots, count], prompt included */
  attngen_tensor cum_log_probs; /* [slots, count] */
  attngen_tensor log_probs;     /* optional, like tokens */
} attngen_sequences;

/* A request starts with its prompt in every beam, cum_log_probs of 0, -inf, -inf, ..., and all else zero. */
typedef struct attngen_beam_state {
  attngen_sequences beams;
  attngen_tensor prompt_lengths; /* [slots] */
  attngen_tensor pad_tokens;     /* [slots] */
  attngen_tensor
      length_penalty; /* optional [slots]: score = cum_log_probs / generated tokens ^ length_penalty */

  /* Finished sequences, with room for as many as there are beams. Without them, ended beams keep their
   * places. */
  attngen_sequences hypotheses;
  attngen_tensor hypothesis_scores; /* like their lengths */
  attngen_tensor hypothesis_counts; /* [slots] */
  attngen_tensor done;              /* flags [slots]: the hypotheses are final */
} attngen_beam_state;

/* Extends the beams of each request that has one whose `finished` is 0. It needs a workspace. */
typedef struct attngen_beam_step_params {
  size_t size;
  attngen_tensor logits;  /* float32, fp16 or bf16 [rows * beams, vocab] */
  attngen_tensor slots;   /* [rows]: each row's slot, or -1; if absent, row i is slot i */
  attngen_tensor out;     /* [rows, beams]: the new tokens, or the pad token of the slot, else of slot 0 */
  attngen_tensor parents; /* optional [rows, beams]: the beam that each continues */
  attngen_beam_state state;
  attngen_tensor finished; /* flags [slots, beams]: attngen_finished bits, as in decoder.h */

  /* The rest is optional. */
  attngen_tensor end_tokens;     /* [slots, at most 64], padded with -1 */
  attngen_tensor stop_words;     /* [slots, 2, width], as in decoder.h */
  attngen_tensor max_lengths;    /* [slots], prompt included */
  attngen_tensor diversity_rate; /* [slots]: times a beam's number, is added when its candidates are ranked */
  attngen_tensor early_stopping; /* [slots]: 1 once the hypotheses are full; 0 once no beam beats them now;
                                    else once none ever can */
  int32_t keep_scale;            /* the logits are added as they are, with no log-softmax */

  attngen_tensor cache_indirection;      /* [slots, beams, cache slots], as attention takes it */
  attngen_tensor next_cache_indirection; /* receives its update; if absent, that is made in place */
  int32_t kept_tokens, ring_size;

  /* TensorRT-LLM's rules: only an end token makes a hypothesis, and is not counted in its length; and early
   * stopping goes by the best candidate, even one that ends, and by the tensors' max_length. */
  int32_t trtllm_rules;
  attngen_tensor worst_scores; /* [slots]: receives the least of the hypothesis_scores */
  /* Like the beams' tokens. Each gets the step's column, and is never reordered. */
  attngen_tensor tree_tokens, tree_parents, tree_log_probs;
} attngen_beam_step_params;

ATTNGEN_API attngen_status attngen_beam_step(const attngen_beam_step_params* params,
                                             const attngen_call* call);
ATTNGEN_API attngen_status attngen_beam_step_plan(const attngen_beam_step_params* params,
                                                  const attngen_call* call, attngen_plan* plan);

/* Gives each slot's best sequences by falling score: of its hypotheses and, unless it is done, its beams.
 * Where there are too few, the rest have length 0 and score -inf. */
typedef struct attngen_gather_beams_params {
  size_t size;
  attngen_beam_state state; /* only read */
  attngen_sequences out;    /* like the beams, padded; log_probs start with the first generated token's */
  attngen_tensor scores;    /* like their lengths */
  attngen_tensor finished;  /* only read */
} attngen_gather_beams_params;

ATTNGEN_API attngen_status attngen_gather_beams(const attngen_gather_beams_params* params,
                                                const attngen_call* call);
ATTNGEN_API attngen_status attngen_gather_beams_plan(const attngen_gather_beams_params* params,
                                                     const attngen_call* call, attngen_plan* plan);

/* Writes out each beam's tokens from a tree, following the parents back from the slot's greatest length. */
typedef struct attngen_trace_beams_params {
  size_t size;
  attngen_tensor tree_tokens, tree_parents; /* [slots, beams, max_length] */
  attngen_tensor lengths;                   /* [slots, beams] */
  attngen_tensor tokens;                    /* like tree_tokens */
  attngen_tensor tree_log_probs, log_probs; /* likewise, both or neither */
  attngen_tensor finished;                  /* a request that is not running is traced, but not checked */
} attngen_trace_beams_params;

ATTNGEN_API attngen_status attngen_trace_beams(const attngen_trace_beams_params* params,
                                               const attngen_call* call);
ATTNGEN_API attngen_status attngen_trace_beams_plan(const attngen_trace_beams_params* params,
                                                    const attngen_call* call, attngen_plan* plan);

/* Collects lists of words that are given by their device addresses, each a contiguous [2, widths[i]]. */
typedef struct attngen_collect_words_params {
  size_t size;
  attngen_tensor addresses; /* int64 [slots]; 0 is no list */
  attngen_tensor widths;    /* [slots], at most the width of out */
  attngen_tensor out;       /* [slots, 2, width], padded with -1 */
  attngen_tensor finished;  /* a request that is not running gets no list */
} attngen_collect_words_params;

ATTNGEN_API attngen_status attngen_collect_words(const attngen_collect_words_params* params,
                                                 const attngen_call* call);
ATTNGEN_API attngen_status attngen_collect_words_plan(const attngen_collect_words_params* params,
                                                      const attngen_call* call, attngen_plan* plan);

#ifdef __cplusplus
}
#endif

#endif /* ATTNGEN_BEAM_SEARCH_H_ */
