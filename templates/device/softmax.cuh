// The online softmax of 16 rows. For each step's scores S, in base 2:
//
//   max' = max(max, S)    P = 2^(S - max')    factor = 2^(max - max')    sum' = factor * sum + Σ P
//
// The caller multiplies its output by the same factor, and in the end divides it by the sum.
#pragma once

#include <cfloat>

#include "device/ptx/numbers.cuh"
#include "device/row_max.cuh"

namespace attngen {

#define ATTNGEN_MINUS_INFINITY __uint_as_float(0xff800000u)

// A row's weights so far are 2^(logit - max), and add up to `sum`. With no key, max is -inf and sum is 0.
struct RowTotal {
  float max, sum;
};

// What weights relative to `from` must be multiplied by to be relative to the higher `to`.
DEVICE float rescale_factor(float from, float to, float to_log2 = 1.f) {
  return from == to ? 1.f : ptx::exp2((from - to) * to_log2);
}

// Beyond this, the rounding of an offset that is taken off base-2 logits would show in the weights.
DEVICE bool is_moderate(float offset) { return fabsf(offset) < 4096.f; }

// Weights are taken relative to a `max` that follows the true maximum only once that has risen by kSlack. So
// most steps need neither an exchange between lanes nor a rescaling of the output.
template <Dtype kDtype>
class OnlineSoftmax {
 public:
  // `by_bits` allows a quicker search for the maximum on SM90, after which `total` cannot give the true one.
  DEVICE OnlineSoftmax(bool by_bits = false) : may_go_by_bits_(by_bits) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      max_[half] = lane_max_[half] = ATTNGEN_MINUS_INFINITY;
      sum_[half] = 0;
    }
  }

  // Turns scores into weights in place. Returns whether the output so far needs `rescale`; all lanes agree.
  // With kExpectsEmptyRows, rows that have yet to see a key do not send each step the long way.
  template <bool kExpectsEmptyRows = false, int kSize>
  DEVICE bool update(float (&scores)[kSize], float to_log2) {
    bool stale = false;
    if (goes_by_bits_) {  // only a positive score could outgrow the max
      UNROLL
      for (int half = 0; half < 2; ++half) lane_max_[half] = largest_if_positive(scores, half);
    } else {
      UNROLL
      for (int half = 0; half < 2; ++half) {
        UNROLL
        for (int slot = 0; slot < kSize / 2; ++slot) {
          lane_max_[half] = fmaxf(lane_max_[half], scores[fragment::element(half, slot)]);
        }
        const bool is_empty = kExpectsEmptyRows && lane_max_[half] == ATTNGEN_MINUS_INFINITY;
        stale |= !is_moderate(offset_of(max_[half], to_log2)) && !is_empty;
      }
    }
    float offset[] = {offset_of(max_[0], to_log2), offset_of(max_[1], to_log2)};
    UNROLL
    for (int half = 0; half < 2; ++half) {
      stale |= outgrew(lane_max_[half], offset[half], to_log2);
      if (kExpectsEmptyRows) offset[half] = fmaxf(offset[half], -FLT_MAX);
    }
    stale = __any_sync(ptx::kAllLanes, stale);
    if (stale) raise_max(scores, offset, to_log2);
    take_weights(scores, to_log2, offset);
    return stale;
  }

  // `update` in parts, for a caller that may drop the step. This one finds the largest of the lane's scores,
  // and returns whether the lane needs `raise_max` before `take_weights`.
  template <int kSize>
  DEVICE bool look_at(const float (&scores)[kSize], float to_log2, float (&largest)[2], float (&offset)[2]) {
    if (goes_by_bits_) {
      largest[0] = largest_if_positive(scores, 0), largest[1] = largest_if_positive(scores, 1);
    } else {
      largest[0] = largest_of_lane(scores, 0), largest[1] = largest_of_lane(scores, 1);
    }
    bool stale = false;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      offset[half] = offset_of(max_[half], to_log2);
      lane_max_[half] = fmaxf(lane_max_[half], largest[half]);
      stale |= !is_moderate(offset[half]) | outgrew(largest[half], offset[half], to_log2);
    }
    return stale;
  }

  // The row's largest score so far. By bits, it may fall short of one that is negative.
  DEVICE float largest(int half) const { return ptx::quad_max(lane_max_[half]); }

  // Returns whether it did so far.
  DEVICE bool stop_going_by_bits() {
    const bool did = goes_by_bits_;
    may_go_by_bits_ = goes_by_bits_ = false;
    return did;
  }

  // The assembler starts `take_weights` with all the multiplications, which beside a running product delay
  // the exponentials. Here each kGroup scores seem to need the sum of the last group but one, which spreads
  // them.
  template <int kSize>
  DEVICE void take_weights_evenly(float (&scores)[kSize], float to_log2, const float (&offset)[2]) {
    constexpr int kGroup = kSize % 16 ? 8 : 16;
    float now[] = {offset[0], offset[1]};
    UNROLL
    for (int first = 0; first < kSize; first += kGroup) {
      const auto after = [&](int half) { return first ? fmaf(sum_[half], 0.f, offset[half]) : offset[half]; };
      const float next[] = {after(0), after(1)};
      take_weights(reinterpret_cast<float (&)[kGroup]>(scores[first]), to_log2, now);
      now[0] = next[0], now[1] = next[1];
    }
  }

  // Each row decides for itself, so that its bits do not depend on the other rows of the warp.
  template <int kSize>
  DEVICE void raise_max(float (&scores)[kSize], float (&offset)[2], float to_log2) {
    float subtrahend[2];
    bool high_enough = true;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const float true_max = ptx::quad_max(lane_max_[half]);
      const float max =
          !is_moderate(offset[half]) || outgrew(true_max, offset[half], to_log2) ? true_max : max_[half];
      factor_[half] = rescale_factor(max_[half], max, to_log2);
      sum_[half] *= factor_[half];
      max_[half] = max;
      const bool moderate = is_moderate(offset_of(max, to_log2));
      high_enough &= moderate && is_high(offset_of(max, to_log2));
      offset[half] = moderate ? offset_of(max, to_log2) : -kLift;
      subtrahend[half] = moderate || max == ATTNGEN_MINUS_INFINITY ? 0.f : max;
    }
    goes_by_bits_ = may_go_by_bits_ && __all_sync(ptx::kAllLanes, high_enough);
    if (__any_sync(ptx::kAllLanes, subtrahend[0] != 0 || subtrahend[1] != 0)) {
      UNROLL
      for (int i = 0; i < kSize; ++i) scores[i] -= subtrahend[i / 2 % 2];
    }
  }

  // As `update` of the natural logits whose base-2 values are `products * to_log2 + bias`, which it never
  // works out. It does nothing and returns false unless the max can stay as it is. All lanes agree.
  template <int kSize>
  DEVICE bool update_if_steady(float (&products)[kSize], float to_log2, float2 bias) {
    bool stale = !goes_by_bits_;
    float offset[2];
    UNROLL
    for (int half = 0; half < 2; ++half) {
      offset[half] = offset_of(max_[half], kLog2E) - (half ? bias.y : bias.x);
      stale |= !(is_moderate(offset[half]) && is_high(offset[half])) |
               outgrew(largest_if_positive(products, half), offset[half], to_log2);
    }
    if (__any_sync(ptx::kAllLanes, stale)) return false;
    take_weights(products, to_log2, offset);
    return true;
  }

  template <int kSize>
  DEVICE void rescale(float (&output)[kSize]) const {
    UNROLL
    for (int i = 0; i < kSize; ++i) output[i] *= factor_[i / 2 % 2];
  }

  // Adds what an earlier span of keys left at `saved`, and then leaves all there, to start again from 0. A
  // lane's values lie 32 floats apart. `output` must have been rescaled.
  template <int kSize>
  DEVICE void carry(float (&output)[kSize], volatile float* saved, bool takes, bool leaves, float to_log2) {
    if (takes) {
      float factors[2];
      UNROLL
      for (int half = 0; half < 2; ++half) {
        factors[half] = rescale_factor(saved[32 * half], max_[half], to_log2);
        sum_[half] = fmaf(saved[32 * (2 + half)], factors[half], sum_[half]);
      }
      UNROLL
      for (int i = 0; i < kSize; ++i) output[i] = fmaf(saved[32 * (4 + i)], factors[i / 2 % 2], output[i]);
    }
    if (leaves) {
      UNROLL
      for (int half = 0; half < 2; ++half) {
        saved[32 * half] = max_[half];
        saved[32 * (2 + half)] = sum_[half], sum_[half] = 0;
      }
      UNROLL
      for (int i = 0; i < kSize; ++i) saved[32 * (4 + i)] = output[i], output[i] = 0;
    }
  }

  // Of the weights as `update` gave them.
  DEVICE float sum(int half) const { return ptx::quad_sum(sum_[half]); }

  // Ends the row. With `true_maximum`, max is its largest score. The output must be multiplied by `factor`.
  DEVICE RowTotal total(int half, float to_log2, bool true_maximum, float& factor) const {
    float max = max_[half];
    factor = 1.f / (1 << kLift);
    if (true_maximum) {
      const float offset = offset_of(max, to_log2);
      max = ptx::quad_max(lane_max_[half]);
      // The weight that `update` gave the maximum, rounding included.
      if (is_moderate(offset)) factor = ptx::rounded_reciprocal(ptx::exp2(fmaf(max, to_log2, -offset)));
    }
    return {max * to_log2, sum(half) * factor};
  }

 private:
  static constexpr float kSlack = 8;  // in base 2, as is kLift
  // fp16 holds weights up to 2^15, and loses digits below 2^-14, where very many keys may lie.
  static constexpr int kLift = kDtype == Dtype::fp16 ? 7 : 0;

  DEVICE static float offset_of(float max, float to_log2) {
    return kLift ? fmaf(max, to_log2, -kLift) : max * to_log2;
  }

  // Whether only a positive score could outgrow it.
  DEVICE static bool is_high(float offset) { return offset > -kSlack - kLift; }

  DEVICE static bool outgrew(float true_max, float offset, float to_log2) {
    return fmaf(true_max, to_log2, -offset) > kSlack + kLift;
  }

  template <int kSize>
  DEVICE void take_weights(float (&scores)[kSize], float to_log2, const float (&offset)[2]) {
    UNROLL
    for (int i = 0; i < kSize; ++i) {
      scores[i] = ptx::exp2(fmaf(scores[i], to_log2, -offset[i / 2 % 2]));
      sum_[i / 2 % 2] += scores[i];
    }
  }

  bool may_go_by_bits_, goes_by_bits_ = false;
  float max_[2], factor_[2];
  float lane_max_[2], sum_[2];  // over this lane's columns only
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

}  // namespace attngen
