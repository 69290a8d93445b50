// Skip-softmax: leaves out the steps whose weights are all negligible beside their rows' largest so far.
#pragma once

#include "attention/parts/scores.cuh"

namespace attngen::attention {

// Of a row's largest weight, which another must reach to be needed.
DEVICE float log2_share(float factor, const Tile& tile) {
  return fminf(ptx::log2(factor * ptx::reciprocal(float(tile.sequence.kv_len))), 0.f);
}

class StepCount {
 public:
  DEVICE bool count(bool skipped) {
    ++steps_;
    skipped_ += skipped;
    return skipped;
  }

 protected:
  DEVICE void add_to(const Skipping& skipping) const {
    if (!skipping.counts) return;
    atomicAdd(skipping.counts, steps_);
    atomicAdd(skipping.counts + 1, skipped_);
  }

  unsigned steps_ = 0, skipped_ = 0;
};

// For kBands bands of 16 rows that skip together.
template <int kBands>
class Skipper : public StepCount {
 public:
  DEVICE Skipper(float factor, const Tile& tile, int first_row) : log2_share_(log2_share(factor, tile)) {
    UNROLL
    for (int i = 0; i < 2 * kBands; ++i) {
      // No score comes near the maximum of a padding row, so what that holds has no say.
      const bool real = tile.is_real(tile.query(first_row + fragment::row(ptx::lane(), i)));
      max_[i] = real ? ATTNGEN_MINUS_INFINITY : -ATTNGEN_MINUS_INFINITY;
    }
  }

  // Whether either of this lane's rows needs a step with these maxima. If any lane says so, it is taken.
  template <class Rules>
  DEVICE bool needs(int band, const float (&row_max)[2], const Rules& rules) {
    bool needed = steps_ == 0 || log2_share_ == ATTNGEN_MINUS_INFINITY;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      float& max = max_[2 * band + half];
      needed |= row_max[half] > max || (row_max[half] - max) * rules.to_log2(half) >= log2_share_;
      max = fmaxf(max, row_max[half]);
    }
    return needed;
  }

  // The first thread of those that skip together calls this. Padding alone is not counted.
  DEVICE void report(const Skipping& skipping) const {
    if (max_[0] != -ATTNGEN_MINUS_INFINITY) add_to(skipping);
  }

 private:
  float log2_share_;
  float max_[2 * kBands];  // each row's maximum so far
};

}  // namespace attngen::attention
