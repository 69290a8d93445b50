#pragma once

#include "attention/decode/key_lists.cuh"
#include "attention/parts/bad_values.cuh"

namespace attngen::decode {

// The kLength steps that a warp takes next: every kStride-th before `end`, less those that a key list or a
// custom mask leaves empty. After the last come `end` or more. The whole warp makes each call.
template <class Config, int kStride, int kLength>
class StepQueue {
 public:
  // `tile` is the one in shared memory, which a bad mask spoils.
  DEVICE StepQueue(const Problem& problem, Tile& tile, int first, int end)
      : problem_(problem), tile_(tile), next_(first), end_(end) {
    if constexpr (kMaySkip) {
      NO_UNROLL
      for (int i = 0; i < kLength; ++i) pop();
    }
  }

  DEVICE int operator[](int ahead) const { return kMaySkip ? steps_[ahead] : next_ + ahead * kStride; }
  // Whether the custom mask hides any of the first one.
  DEVICE bool is_masked() const { return kMaySkip && masked_ & 1; }

  DEVICE void pop() {
    if constexpr (kMaySkip) {
      UNROLL
      for (int i = 1; i < kLength; ++i) steps_[i - 1] = steps_[i];
      steps_[kLength - 1] = next_;
      if (has_key_list<Config>(problem_) || has_custom_mask()) return push_live_step();
    }
    next_ += kStride;
  }

 private:
  static constexpr bool kMaySkip = Config::kKeyBlocks != Option::off || Config::kCustomMask != Option::off;

  DEVICE bool has_custom_mask() const { return enabled(Config::kCustomMask, problem_.mask.blocks.data); }

  DEVICE void push_live_step() {
    NO_UNROLL
    for (; !judged_live_ && next_ < end_; next_ += 32 * kStride) judge(next_ + ptx::lane() * kStride);
    const int lane = __ffs(judged_live_) - 1;
    steps_[kLength - 1] = judged_live_ ? next_ - (32 - lane) * kStride : end_;
    masked_ = masked_ >> 1 | (judged_masked_ >> lane % 32u & 1) << (kLength - 1);
    judged_live_ &= judged_live_ - 1;
  }

  // Each lane takes a step.
  DEVICE void judge(int step) {
    const attention::KeySpan keys = step < end_ ? any_keys_of(step) : attention::KeySpan{};
    bool is_live = keys.end > 0, is_masked = false;
    if (is_live && has_custom_mask()) {
      const attention::MaskSummary summary = summarize(keys);
      attention::check_mask_blocks(problem_, tile_, summary);
      is_live = summary.shows_some(), is_masked = summary.hides_some();
    }
    judged_live_ = __ballot_sync(ptx::kAllLanes, is_live);
    judged_masked_ = __ballot_sync(ptx::kAllLanes, is_masked);
  }

  // Blocks share a step only where there is no mask.
  DEVICE attention::KeySpan any_keys_of(int step) const {
    if (!has_key_list<Config>(problem_)) return tile_.keys.span(step, kStepKeys);
    const attention::KeyBlocks& blocks = problem_.key_blocks;
    attention::KeySpan keys = {};
    NO_UNROLL
    for (int i = 0; i < blocks.step_blocks && keys.end == 0; ++i)
      keys = listed_span(blocks, tile_, step, i * blocks.size.value);
    return keys;
  }

  DEVICE attention::MaskSummary summarize(attention::KeySpan keys) const {
    const int group = tile_.packed_heads.value;
    const int rows = lesser(tile_.live_rows(Config::kRows), tile_.sequence.q_len * group - tile_.first_row);
    if (rows <= 0) return {};
    attention::Query first = tile_.query(0), last = tile_.query(rows - 1);
    if (first.token != last.token) first.head = tile_.first_head, last.head = tile_.first_head + group - 1;
    return attention::summarize(problem_.mask, tile_.sequence.index, first, last, keys.first,
                                lesser(keys.first + kStepKeys, keys.end) - 1);
  }

  const Problem& problem_;
  Tile& tile_;
  int next_;  // the first that is not yet queued or judged; without skipping, the first of all
  int end_;
  int steps_[kLength] = {};
  uint32_t masked_ = 0;                           // a bit for each of those
  uint32_t judged_live_ = 0, judged_masked_ = 0;  // a bit for each of the 32 before `next_`
};

}  // namespace attngen::decode
