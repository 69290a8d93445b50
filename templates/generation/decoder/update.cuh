// What a new token does to its request. One warp runs it.
#pragma once

#include "attngen/decoder.h"
#include "generation/decoder/problem.h"
#include "generation/sample/choose.cuh"

namespace attngen::decoder {

DEVICE void decay_top_p(const StepProblem& p, int slot, int token) {
  const float decayed = fmaxf(p.current_top_p.at(slot) * p.top_p_decay.at(slot), p.top_p_floor.at(slot));
  p.current_top_p.set(slot, token == p.top_p_reset_token.at(slot) ? p.top_p.at(slot) : decayed);
}

DEVICE void record(const StepProblem& p, int slot, int place, sample::Choice choice) {
  p.requests.history(slot)[place] = choice.token;
  if (p.log_probs)
    p.log_probs[slot * p.log_prob_slot_stride + place * p.log_prob_token_stride] = choice.log_prob;
  p.cum_log_probs.set(slot, __fadd_rn(p.cum_log_probs.at(slot), choice.log_prob));
}

DEVICE bool is_end_token(const Requests& requests, int slot, int token) {
  bool found = false;
  for (int i = ptx::lane(); i < requests.end_token_count; i += kWarpLanes)
    found |= requests.end_tokens.at(slot, i) == token;
  return __any_sync(ptx::kAllLanes, found);
}

// Appends the token, and returns the request's attngen_finished bits.
DEVICE int append(const StepProblem& p, int slot, sample::Choice choice) {
  const int place = p.requests.length(slot);
  const bool ended = is_end_token(p.requests, slot, choice.token);
  if (ptx::lane() == 0) {
    record(p, slot, place, choice);
    decay_top_p(p, slot, choice.token);
  }
  if (ended && p.drop_end_token) return ATTNGEN_FINISHED_END_TOKEN;
  const int length = place + 1;
  __syncwarp();  // every lane has read the old length
  if (ptx::lane() == 0) p.requests.lengths.set(slot, length);
  __syncwarp();  // every lane sees the new token
  const bool stopped = __any_sync(
      ptx::kAllLanes, p.stop_words.any_ends(slot, p.requests.history(slot), length, ptx::lane(), kWarpLanes));
  return (ended ? ATTNGEN_FINISHED_END_TOKEN : 0) | (stopped ? ATTNGEN_FINISHED_STOP_WORD : 0) |
         (length >= p.limit(slot) ? ATTNGEN_FINISHED_LENGTH : 0);
}

}  // namespace attngen::decoder
