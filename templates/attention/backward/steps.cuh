// Finds an item's steps, and leaves out those that a custom mask or key ranges hide.
#pragma once

#include "attention/backward/items.h"
#include "attention/parts/custom_mask.h"
#include "device/ptx/warp.cuh"

namespace attngen::backward {

// Whether any query of the step sees any of its keys. It also marks a step that a custom mask partly hides.
template <class Config>
DEVICE bool is_shown(const attention::Problem& problem, const Item& item, Step& step) {
  const Span held{item.first, item.first + item.count};
  const Span streamed{step.first, lesser(step.first + Config::kWidth, item.end)};
  const Span queries = Config::kHoldsKeys ? streamed : held, keys = Config::kHoldsKeys ? held : streamed;
  const auto meets_keys = [&](Span span) { return span.first < keys.end && keys.first < span.end; };
  if (streamed.end <= streamed.first) return false;
  if (enabled(Config::kKeyRanges, problem.key_ranges.data)) {
    const Span band{keys_of(problem, item.sequence, queries.first).first,
                    keys_of(problem, item.sequence, queries.end - 1).end};
    if (!meets_keys(band) &&
        !meets_keys(attention::hull_of_key_ranges(problem, item.sequence, queries.first, queries.end)))
      return false;
  }
  if (!enabled(Config::kCustomMask, problem.mask.blocks.data)) return true;
  const attention::MaskSummary summary =
      attention::summarize(problem.mask, item.sequence.index, {queries.first, step.head},
                           {queries.end - 1, step.head}, keys.first, keys.end - 1);
  if (summary.largest > attention::Block::by_bits) {
    problem.alarm.raise(Demand::mask_block,
                        problem.mask.blocks.sequence_stride ? item.sequence.index : kEveryRequest,
                        int(summary.largest));
  }
  step.is_masked |= summary.hides_some();
  return summary.shows_some();
}

// A whole warp uses one. It gives at least one step, if only a hidden one.
template <class Config>
class Steps {
 public:
  DEVICE Steps(const attention::Problem& problem, const Item& item) : problem_(problem), item_(item) {
    if constexpr (kSkips) look_ahead();
  }

  DEVICE Step next() {
    if constexpr (!kSkips) return step_at(item_, judged_++, Config::kWidth);
    const int lane = __ffs(shown_) - 1;
    Step step = step_at(item_, shown_ ? judged_ - 32 + lane : 0, Config::kWidth);
    step.is_masked = !shown_ || masked_ >> lane & 1;
    shown_ &= shown_ - 1;
    look_ahead();
    step.is_last = !shown_;
    return step;
  }

 private:
  static constexpr bool kSkips = Config::kKeyRanges != Option::off || Config::kCustomMask != Option::off;

  // Each lane judges one step.
  DEVICE void look_ahead() {
    NO_UNROLL
    for (; !shown_ && judged_ < item_.steps; judged_ += 32) {
      const int index = judged_ + ptx::lane();
      Step step = step_at(item_, index, Config::kWidth);
      shown_ = __ballot_sync(ptx::kAllLanes, index < item_.steps && is_shown<Config>(problem_, item_, step));
      masked_ = __ballot_sync(ptx::kAllLanes, step.is_masked);
    }
  }

  const attention::Problem& problem_;
  const Item& item_;
  int judged_ = 0;
  uint32_t shown_ = 0, masked_ = 0;  // of the last 32 that were judged, and not yet given
};

}  // namespace attngen::backward
