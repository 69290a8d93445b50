// Bias, temperature, penalties and bans, for one segment of a row. Each block counts its own tokens in the
// history, so there is no table of counts to keep. Operations round one by one, as the reference's do.
#pragma once

#include "generation/decoder/problem.h"
#include "generation/sample/spans.cuh"

namespace attngen::decoder {

using sample::kLaneTokens, sample::kWarpSpans, sample::kSegmentTokens, sample::kStreamThreads;
using sample::LaneLogits, sample::Segment;

// For each token of a segment: how often it has occurred, and whether it is banned.
class Marks {
 public:
  static constexpr uint32_t kBanned = 1u << 31;

  DEVICE Marks(int begin, int vocab) : begin_(begin), size_(lesser(vocab - begin, kSegmentTokens)) {
    for (int i = threadIdx.x; i < kSegmentTokens / kLaneTokens; i += kStreamThreads) lanes()[i] = {};
  }
  DEVICE bool covers(int token) const { return uint32_t(token) - begin_ < size_; }
  DEVICE void count(int token) const { atomicAdd(of(token), 1); }
  DEVICE void ban(int token) const { atomicOr(of(token), kBanned); }
  DEVICE Chunk of_lane(int first) const { return lanes()[(first - begin_) / kLaneTokens]; }

 private:
  static DEVICE Chunk* lanes() {
    __shared__ Chunk marks[kSegmentTokens / kLaneTokens];
    return marks;
  }
  DEVICE uint32_t* of(int token) const { return reinterpret_cast<uint32_t*>(lanes()) + (token - begin_); }

  uint32_t begin_, size_;
};

struct Penalties {
  float repetition, presence, frequency;

  DEVICE bool any() const { return repetition != 1 || presence != 0 || frequency != 0; }
  // With r the repetition penalty:  (logit < 0 ? logit * r : logit / r) - presence - frequency * count
  DEVICE float apply(float logit, uint32_t count) const {
    const float scaled = logit < 0 ? __fmul_rn(logit, repetition) : __fdiv_rn(logit, repetition);
    return __fsub_rn(scaled, __fadd_rn(presence, __fmul_rn(frequency, count)));
  }
};

DEVICE void mark_history(const Marks& marks, const int32_t* history, int length, bool counts,
                         int ngram_size) {
  if (!counts && ngram_size <= 0) return;
  for (int place = threadIdx.x; place < length; place += kStreamThreads) {
    const int token = history[place];
    if (!marks.covers(token)) continue;
    if (counts) marks.count(token);
    const int before = ngram_size - 1;
    if (ngram_size > 0 && before <= place && ends_with(history, length, {history + place - before, before}))
      marks.ban(token);
  }
}

DEVICE void mark_bans(const Marks& marks, const Requests& requests, int slot, int request) {
  if (requests.generated(slot) < requests.min_new_tokens.at(request))
    for (int i = threadIdx.x; i < requests.end_token_count; i += kStreamThreads)
      if (const int token = requests.end_tokens.at(request, i); marks.covers(token)) marks.ban(token);
  for (int i = threadIdx.x; i < requests.bad_words.width; i += kStreamThreads) {
    const Word word = requests.bad_words.word(request, i);
    if (word.length == 0) continue;
    const int last = word.last();
    if (marks.covers(last) && ends_with(requests.history(slot), requests.length(slot), word.without_last()))
      marks.ban(last);
  }
}

DEVICE void add_bias(const Logits& bias, int request, const Segment& segment, LaneLogits (&x)[kWarpSpans]) {
  LaneLogits terms[kWarpSpans];
  sample::load_spans(bias, request, segment.spans, terms);
  UNROLL
  for (int s = 0; s < kWarpSpans; ++s) {
    UNROLL
    for (int i = 0; i < kLaneTokens; ++i) x[s][i] += terms[s][i];
  }
}

DEVICE void store_lane(const Logits& out, int row, int first, const LaneLogits& x) {
  float* target = reinterpret_cast<float*>(out.data + row * out.row_stride) + first;
  if (out.aligned) {
    if (first < out.vocab) *reinterpret_cast<float4*>(target) = {x[0], x[1], x[2], x[3]};
    return;
  }
  UNROLL
  for (int i = 0; i < kLaneTokens; ++i)
    if (first + i < out.vocab) target[i] = x[i];
}

// x = banned ? -inf : penalise((logit + bias) / temperature). It is written out, and left in `x` too.
DEVICE void process(const ProcessProblem& problem, const Segment& segment, int slot,
                    LaneLogits (&x)[kWarpSpans]) {
  const Requests& requests = problem.requests;
  const int request = slot / requests.rows_per_setting;
  sample::load_spans(problem.logits, segment.row, segment.spans, x);
  const float temperature = requests.temperature.at(request);
  const Penalties penalties{requests.repetition_penalty.at(request), requests.presence_penalty.at(request),
                            requests.frequency_penalty.at(request)};

  const Marks marks(segment.begin, problem.logits.vocab);
  __syncthreads();
  mark_history(marks, requests.history(slot), requests.length(slot), penalties.any(),
               requests.no_repeat_ngram_size.at(request));
  mark_bans(marks, requests, slot, request);
  if (requests.bias.data) add_bias(requests.bias, request, segment, x);
  __syncthreads();

  UNROLL
  for (int s = 0; s < kWarpSpans; ++s) {
    const int first = sample::first_token(segment.spans[s]);
    const Chunk lane_marks = marks.of_lane(first);
    UNROLL
    for (int i = 0; i < kLaneTokens; ++i) {
      if (temperature > 0 && temperature != 1) x[s][i] = __fdiv_rn(x[s][i], temperature);
      if (const uint32_t mark = lane_marks.words[i])
        x[s][i] = mark & Marks::kBanned ? -INFINITY : penalties.apply(x[s][i], mark);
    }
    store_lane(problem.processed, segment.row, first, x[s]);
  }
}

}  // namespace attngen::decoder
