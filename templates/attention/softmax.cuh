// The online softmax of 16 rows.
#pragma once

#include "attention/scores.cuh"

namespace attngen::attention {

// A row's weights so far are 2^(logit - top), and add up to `sum`. With no key, top is -inf and sum is 0.
struct RowTotal {
  float top, sum;
};

// What weights relative to `from` must be multiplied by to be relative to the higher `to`.
DEVICE float rebase(float from, float to, float to_log2 = 1.f) {
  return from == to ? 1.f : ptx::exp2((from - to) * to_log2);
}

// Weights are taken relative to a `top` that follows the row maximum only once that has risen by kSlack. So most
// steps need neither an exchange between lanes nor a rescaling of the output.
class OnlineSoftmax {
 public:
  DEVICE OnlineSoftmax() {
    UNROLL for (int half = 0; half < 2; ++half) {
      top_[half] = peak_[half] = ATTNGEN_MINUS_INFINITY;
      sum_[half] = 0;
    }
  }

  // Turns scores into weights in place. Returns whether the output so far needs `rescale`; all lanes agree.
  template <int kSize>
  DEVICE bool update(float (&scores)[kSize], float to_log2) {
    float offset[2];
    bool stale = false;
    UNROLL for (int half = 0; half < 2; ++half) {
      float odd = scores[fragment::element(half, 1)];
      UNROLL for (int slot = 0; slot < kSize / 2; slot += 2) {
        peak_[half] = fmaxf(peak_[half], scores[fragment::element(half, slot)]);
        odd = fmaxf(odd, scores[fragment::element(half, slot + 1)]);
      }
      peak_[half] = fmaxf(peak_[half], odd);
      offset[half] = top_[half] * to_log2;
      stale |= !is_moderate(offset[half]) | outgrew(peak_[half], offset[half], to_log2);
    }
    stale = __any_sync(ptx::kAllLanes, stale);
    if (stale) move_tops(scores, offset, to_log2);
    UNROLL for (int i = 0; i < kSize; ++i) {
      scores[i] = ptx::exp2(fmaf(scores[i], to_log2, -offset[i / 2 % 2]));
      sum_[i / 2 % 2] += scores[i];
    }
    return stale;
  }

  template <int kSize>
  DEVICE void rescale(float (&output)[kSize]) const {
    UNROLL for (int i = 0; i < kSize; ++i) output[i] *= shrink_[i / 2 % 2];
  }

  // Ends the row. With `true_maximum`, top is the row's maximum, and the output must be multiplied by `factor`.
  DEVICE RowTotal total(int half, float to_log2, bool true_maximum, float& factor) const {
    const float top = true_maximum ? ptx::quad_max(peak_[half]) : top_[half];
    factor = rebase(top_[half], top, to_log2);
    return {top * to_log2, ptx::quad_sum(sum_[half]) * factor};
  }

 private:
  static constexpr float kSlack = 8;  // in base 2; fp16 holds weights up to 2^15

  // Beyond this, the rounding of `offset` would show in the weights.
  DEVICE static bool is_moderate(float offset) { return fabsf(offset) < 4096.f; }
  DEVICE static bool outgrew(float peak, float offset, float to_log2) {
    return fmaf(peak, to_log2, -offset) > kSlack;
  }

  // Each row decides for itself, so that its bits do not depend on the other rows of the warp.
  template <int kSize>
  DEVICE void move_tops(float (&scores)[kSize], float (&offset)[2], float to_log2) {
    float subtrahend[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const float peak = ptx::quad_max(peak_[half]);
      const float top = !is_moderate(offset[half]) || outgrew(peak, offset[half], to_log2) ? peak : top_[half];
      shrink_[half] = rebase(top_[half], top, to_log2);
      sum_[half] *= shrink_[half];
      top_[half] = top;
      const bool moderate = is_moderate(top * to_log2);
      offset[half] = moderate ? top * to_log2 : 0.f;
      subtrahend[half] = moderate || top == ATTNGEN_MINUS_INFINITY ? 0.f : top;
    }
    if (__any_sync(ptx::kAllLanes, subtrahend[0] != 0 || subtrahend[1] != 0)) {
      UNROLL for (int i = 0; i < kSize; ++i) scores[i] -= subtrahend[i / 2 % 2];
    }
  }

  float top_[2], shrink_[2];
  float peak_[2], sum_[2];  // over this lane's columns only
};

// Weights as the left operands of the products with V, one for each 16 keys.
template <Dtype kDtype, int kSize>
DEVICE void pack_weights(uint32_t (&operands)[kSize / 8][4], const float (&weights)[kSize]) {
  UNROLL for (int i = 0; i < kSize / 2; ++i) {
    operands[i / 4][i % 4] = ptx::pack<kDtype>(weights[2 * i], weights[2 * i + 1]);
  }
}

}  // namespace attngen::attention
