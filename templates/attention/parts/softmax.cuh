// The online softmax of 16 rows.
#pragma once

#include "attention/parts/scores.cuh"
#include "device/peaks.cuh"

namespace attngen::attention {

// A row's weights so far are 2^(logit - top), and add up to `sum`. With no key, top is -inf and sum is 0.
struct RowTotal {
  float top, sum;

  // A NaN in the sum survives any joining of parts, and reaches the output and the LSE.
  DEVICE RowTotal in(const Tile& tile) const { return {top, tile.is_spoiled() ? tile.v_scale : sum}; }
};

// What weights relative to `from` must be multiplied by to be relative to the higher `to`.
DEVICE float rebase(float from, float to, float to_log2 = 1.f) {
  return from == to ? 1.f : ptx::exp2((from - to) * to_log2);
}

// Beyond this, the rounding of an offset that is taken off base-2 logits would show in the weights.
DEVICE bool is_moderate(float offset) { return fabsf(offset) < 4096.f; }

// Weights are taken relative to a `top` that follows the row maximum only once that has risen by kSlack. So
// most steps need neither an exchange between lanes nor a rescaling of the output.
template <Dtype kDtype>
class OnlineSoftmax {
 public:
  // `by_bits` allows a quicker search for the maximum on SM90, after which `total` cannot give the true one.
  DEVICE OnlineSoftmax(bool by_bits = false) : may_go_by_bits_(by_bits) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      top_[half] = peak_[half] = ATTNGEN_MINUS_INFINITY;
      sum_[half] = 0;
    }
  }

  // Turns scores into weights in place. Returns whether the output so far needs `rescale`; all lanes agree.
  template <int kSize>
  DEVICE bool update(float (&scores)[kSize], float to_log2) {
    bool stale = false;
    if (goes_by_bits_) {  // only a positive score could outgrow the top
      UNROLL
      for (int half = 0; half < 2; ++half) peak_[half] = largest_if_positive(scores, half);
    } else {
      UNROLL
      for (int half = 0; half < 2; ++half) {
        UNROLL
        for (int slot = 0; slot < kSize / 2; ++slot) {
          peak_[half] = fmaxf(peak_[half], scores[fragment::element(half, slot)]);
        }
        stale |= !is_moderate(offset_of(top_[half], to_log2));
      }
    }
    return exponentiate(scores, to_log2, stale);
  }

  // The same, for a caller that has the rows' maxima already.
  template <int kSize>
  DEVICE bool update(float (&scores)[kSize], float to_log2, const float (&peaks)[2]) {
    bool stale = false;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      peak_[half] = fmaxf(peak_[half], peaks[half]);
      stale |= !is_moderate(offset_of(top_[half], to_log2));
    }
    return exponentiate(scores, to_log2, stale);
  }

  template <int kSize>
  DEVICE void rescale(float (&output)[kSize]) const {
    UNROLL
    for (int i = 0; i < kSize; ++i) output[i] *= shrink_[i / 2 % 2];
  }

  // Adds what an earlier span of keys left at `saved`, and then leaves all there, to start again from 0. A
  // lane's values lie 32 floats apart. `output` must have been rescaled.
  template <int kSize>
  DEVICE void carry(float (&output)[kSize], volatile float* saved, bool takes, bool leaves, float to_log2) {
    float factors[2] = {};
    const auto pass_on = [&](float& value, int index, int half) {
      if (takes) value = fmaf(saved[32 * index], factors[half], value);
      if (leaves) saved[32 * index] = value, value = 0;
    };
    UNROLL
    for (int half = 0; half < 2; ++half) {
      factors[half] = takes ? rebase(saved[32 * half], top_[half], to_log2) : 0;
      saved[32 * half] = top_[half];
      pass_on(sum_[half], 2 + half, half);
    }
    UNROLL
    for (int i = 0; i < kSize; ++i) pass_on(output[i], 4 + i, i / 2 % 2);
  }

  // Of the weights as `update` gave them.
  DEVICE float sum(int half) const { return ptx::quad_sum(sum_[half]); }

  // Ends the row. With `true_maximum`, top is the row's maximum. The output must be multiplied by `factor`.
  DEVICE RowTotal total(int half, float to_log2, bool true_maximum, float& factor) const {
    float top = top_[half];
    factor = 1.f / (1 << kLift);
    if (true_maximum) {
      const float offset = offset_of(top, to_log2);
      top = ptx::quad_max(peak_[half]);
      // The weight that `update` gave the maximum, rounding included.
      if (is_moderate(offset)) factor = ptx::rounded_reciprocal(ptx::exp2(fmaf(top, to_log2, -offset)));
    }
    return {top * to_log2, sum(half) * factor};
  }

 private:
  static constexpr float kSlack = 8;  // in base 2, as is kLift
  // fp16 holds weights up to 2^15, and loses digits below 2^-14, where very many keys may lie.
  static constexpr int kLift = kDtype == Dtype::fp16 ? 7 : 0;

  DEVICE static float offset_of(float top, float to_log2) {
    return kLift ? fmaf(top, to_log2, -kLift) : top * to_log2;
  }

  DEVICE static bool outgrew(float peak, float offset, float to_log2) {
    return fmaf(peak, to_log2, -offset) > kSlack + kLift;
  }

  template <int kSize>
  DEVICE bool exponentiate(float (&scores)[kSize], float to_log2, bool stale) {
    float offset[] = {offset_of(top_[0], to_log2), offset_of(top_[1], to_log2)};
    UNROLL
    for (int half = 0; half < 2; ++half) stale |= outgrew(peak_[half], offset[half], to_log2);
    stale = __any_sync(ptx::kAllLanes, stale);
    if (stale) move_tops(scores, offset, to_log2);
    UNROLL
    for (int i = 0; i < kSize; ++i) {
      scores[i] = ptx::exp2(fmaf(scores[i], to_log2, -offset[i / 2 % 2]));
      sum_[i / 2 % 2] += scores[i];
    }
    return stale;
  }

  // Each row decides for itself, so that its bits do not depend on the other rows of the warp.
  template <int kSize>
  DEVICE void move_tops(float (&scores)[kSize], float (&offset)[2], float to_log2) {
    float subtrahend[2];
    bool high_enough = true;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const float peak = ptx::quad_max(peak_[half]);
      const float top =
          !is_moderate(offset[half]) || outgrew(peak, offset[half], to_log2) ? peak : top_[half];
      shrink_[half] = rebase(top_[half], top, to_log2);
      sum_[half] *= shrink_[half];
      top_[half] = top;
      const bool moderate = is_moderate(offset_of(top, to_log2));
      high_enough &= moderate && offset_of(top, to_log2) > -kSlack - kLift;
      offset[half] = moderate ? offset_of(top, to_log2) : -kLift;
      subtrahend[half] = moderate || top == ATTNGEN_MINUS_INFINITY ? 0.f : top;
    }
    goes_by_bits_ = may_go_by_bits_ && __all_sync(ptx::kAllLanes, high_enough);
    if (__any_sync(ptx::kAllLanes, subtrahend[0] != 0 || subtrahend[1] != 0)) {
      UNROLL
      for (int i = 0; i < kSize; ++i) scores[i] -= subtrahend[i / 2 % 2];
    }
  }

  bool may_go_by_bits_, goes_by_bits_ = false;
  float top_[2], shrink_[2];
  float peak_[2], sum_[2];  // over this lane's columns only
};

// Rounded weights may add up to a little more than their sum, which would carry the largest fp16 values over
// the edge. A result that is truly larger still becomes infinite.
template <Dtype kDtype>
DEVICE uint32_t pack_results(float low, float high) {
  constexpr float kWithinRounding = 65504 * (1 + 0x1p-9f);
  if (kDtype == Dtype::fp16 && fmaxf(fabsf(low), fabsf(high)) <= kWithinRounding)
    return ptx::pack_finite_fp16(low, high);
  return ptx::pack<kDtype>(low, high);
}

// Weights as the left operands of the products with V, one for each 16 keys.
template <Dtype kDtype, int kSize>
DEVICE void pack_weights(uint32_t (&operands)[kSize / 8][4], const float (&weights)[kSize]) {
  UNROLL
  for (int i = 0; i < kSize / 2; ++i) {
    operands[i / 4][i % 4] = ptx::pack<kDtype>(weights[2 * i], weights[2 * i + 1]);
  }
}

}  // namespace attngen::attention
