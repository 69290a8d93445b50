// A step is sampling's two launches: the first also processes the logits, the second also updates the
// request.
#pragma once

#include "device/views.h"
#include "generation/decoder/words.h"
#include "generation/sample/problem.h"

namespace attngen::decoder {

using sample::Logits;
using sample::PerRow;

constexpr int kNoSlot = -1;

struct Requests {
  int slot_count, capacity;
  int32_t* tokens;
  int64_t token_stride;
  PerRow<int32_t> slots;  // by row
  PerRow<int32_t> lengths, prompt_lengths;

  // The rest is by slot / rows_per_setting.
  int rows_per_setting;
  Logits bias;
  PerRow<float> temperature, repetition_penalty, presence_penalty, frequency_penalty;
  PerRow<int32_t> min_new_tokens, no_repeat_ngram_size;
  IndexTable end_tokens;
  int end_token_count;
  WordLists bad_words;
  bool allows_virtual_tokens;

  // These are safe with any values, since a bad one is found only after the logits are processed.
  HOST_DEVICE int slot_of(int row) const {
    const int slot = slots.data ? slots.at(row) : row;
    return 0 <= slot && slot < slot_count ? slot : kNoSlot;
  }
  HOST_DEVICE int32_t* history(int slot) const { return tokens + slot * token_stride; }
  HOST_DEVICE int length(int slot) const { return clamp(lengths.at(slot), 0, capacity); }
  HOST_DEVICE int generated(int slot) const { return length(slot) - greater(prompt_lengths.at(slot), 0); }
};

struct ProcessProblem {
  int rows;
  Logits logits;
  Logits processed;  // float32
  Requests requests;
  PerRow<uint8_t> finished{};  // by slot
  Alarm alarm{};
};

struct StepProblem : ProcessProblem {
  sample::Summaries summaries;
  PerRow<int32_t> out;  // by row; the rest is by slot
  PerRow<int32_t> top_k, top_p_reset_token, max_lengths;
  PerRow<float> top_p, min_p, current_top_p, top_p_decay, top_p_floor, cum_log_probs;
  PerRow<uint64_t> seed;
  WordLists stop_words;
  float* log_probs;
  int64_t log_prob_slot_stride, log_prob_token_stride;
  int pad_token;
  bool drop_end_token;

  HOST_DEVICE int limit(int slot) const { return lesser(max_lengths.at(slot), requests.capacity); }
  HOST_DEVICE bool is_running(int slot) const { return slot != kNoSlot && !finished.at(slot); }
  HOST_DEVICE bool generates(int slot) const {
    return is_running(slot) && requests.length(slot) < limit(slot);
  }
};

}  // namespace attngen::decoder
