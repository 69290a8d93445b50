// Skip-softmax in the 16-bit consumer, whose softmax has no time to spare for an exchange between warps. Each
// warp decides for its own rows, and one that takes a step says so in shared memory. If none has by the
// consumer's next turn, the product with V is left out too.
#pragma once

#include <cfloat>

#include "attention/parts/skipping.cuh"

namespace attngen::prefill::hopper {

class WarpSkipper : public attention::StepCount {
 public:
  DEVICE WarpSkipper(float factor, const Tile& tile, int first_row) {
    const float share = attention::log2_share(factor, tile);
    // No score reaches a NaN, so what a padding row holds has no say.
    UNROLL
    for (int half = 0; half < 2; ++half)
      margins_[half] = tile.is_real(tile.query(first_row + fragment::row(ptx::lane(), half))) ? share : NAN;
  }

  // After a tile's first step, which is always taken.
  template <class Softmax>
  DEVICE void start(Softmax& softmax, float to_log2) {
    // By bits, the rise of a negative maximum could be missed.
    if (__any_sync(ptx::kAllLanes, fminf(softmax.largest(0), softmax.largest(1)) < 0))
      softmax.stop_going_by_bits();
    UNROLL
    for (float& margin : margins_) margin *= ptx::reciprocal(to_log2);
    follow(softmax);
  }

  // As `softmax.update`, after which it calls `finish()`. A skipped step gets weights of 0.
  template <class Softmax, int kSize, class Finish>
  DEVICE bool update(Softmax& softmax, float (&scores)[kSize], float to_log2, Finish finish) {
    // By bits, `largest` may fall short where all are negative. That can still show that a step is needed.
    float largest[2] = {}, offset[2];
    const auto is_needed = [&] {
      return __any_sync(ptx::kAllLanes, (largest[0] >= thresholds_[0]) | (largest[1] >= thresholds_[1]));
    };
    const bool is_stale = __any_sync(ptx::kAllLanes, softmax.look_at(scores, to_log2, largest, offset));
    const bool seems_needed = is_needed();
    if (!seems_needed | is_stale) {
      const bool looks_again = !seems_needed && softmax.stop_going_by_bits();
      if (looks_again) softmax.look_at(scores, to_log2, largest, offset);
      if (!seems_needed && !(looks_again && is_needed())) {
        UNROLL
        for (float& score : scores) score = 0;
        has_taken_ = !count(true);
        finish();
        return false;
      }
      if (is_stale) softmax.raise_max(scores, offset, to_log2);
    }
    follow(softmax);
    softmax.take_weights_evenly(scores, to_log2, offset);
    finish();
    return is_stale;
  }

  DEVICE bool has_taken() const { return has_taken_; }  // the last step

  DEVICE void report(const attention::Skipping& skipping) const {
    if (ptx::lane() == 0 && !isnan(margins_[0])) add_to(skipping);
  }

 private:
  template <class Softmax>
  DEVICE void follow(const Softmax& softmax) {
    has_taken_ = !count(false);
    UNROLL
    for (int half = 0; half < 2; ++half)
      thresholds_[half] = fmaxf(softmax.largest(half), -FLT_MAX) + margins_[half];
  }

  // The score that a row must reach to need a step, and that less its largest so far.
  float thresholds_[2], margins_[2];
  bool has_taken_;
};

}  // namespace attngen::prefill::hopper
