// The softmax of 16 rows whose weights are rounded to e4m3.
//
// Each step's weights are relative to that step's own row maximum, so none is lost beside a larger one
// elsewhere. The step's product is scaled back when it is added to the output, in float32.
#pragma once

#include "device/softmax.cuh"

namespace attngen::prefill::hopper {

template <int kKeys>
class Fp8Softmax {
 public:
  using Scores = float[kKeys / 2];
  using Weights = uint32_t[kKeys / 32][4];

  // The rounded weights normalise the output. An LSE is better taken from the exact ones, and for stats
  // the largest of those must be exact to the last bit.
  enum class Mode { plain, fast, lse, stats };

  DEVICE Fp8Softmax(Mode mode, float upper_to_log2, float lower_to_log2)
      : mode_(mode), to_log2_{upper_to_log2, lower_to_log2} {}

  template <int kSize>
  DEVICE void start_step(const float (&step_max)[2], Scores& scores, float (&output)[kSize]) {
    true_max_ = fmaxf(true_max_, of_my_half(step_max[0], step_max[1]));
    bool unusual = false;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      offset_[half] = step_max[half] * to_log2_[half];
      unusual |= outgrows_max(step_max[half], half) || must_subtract_first(half);
    }
    if (__any_sync(ptx::kAllLanes, unusual)) adjust(step_max, scores, output);
    UNROLL
    for (int half = 0; half < 2; ++half)
      gain_[half] = rescale_factor(step_max[half], max_[half], to_log2_[half]);
  }

  DEVICE void exponentiate(Weights& weights, const Scores& scores) {
    if (mode_ == Mode::plain) return by_exp2<false>(weights, scores);
    mode_ == Mode::fast ? read_off_codes(weights, scores) : by_exp2<true>(weights, scores);
  }

  // Adds a product of the step's weights to its channels of the output.
  template <int kSize>
  DEVICE void absorb(float* output, const float* product) const {
    UNROLL
    for (int i = 0; i < kSize; ++i) output[i] = fmaf(product[i], gain_[i / 2 % 2], output[i]);
  }

  // Takes the eight columns in which V is all ones.
  DEVICE void absorb_sums(const float* product) {
    sum_ += of_my_half(product[0] * gain_[0], product[2] * gain_[1]);
  }

  DEVICE float to_log2(int half) const { return to_log2_[half]; }

  // As OnlineSoftmax::total, always with the true maximum.
  DEVICE RowTotal total(int half, float to_log2, bool, float& factor) const {
    const float true_max = of_half(true_max_, half), rounded_sum = of_half(sum_, half);
    const float to_true_max = rescale_factor(max_[half], true_max, to_log2) / (1 << kHeadroom);
    const float sum = mode_ >= Mode::lse ? ptx::quad_sum(exact_sum_[half]) : rounded_sum;
    factor = sum == 0 ? 0.f : to_true_max * sum * ptx::reciprocal(rounded_sum);
    return {true_max * to_log2, sum * to_true_max};
  }

 private:
  static constexpr int kHeadroom = 8;  // a step's largest weight is 2^8, as e4m3 ends at 448
  // How far, in base 2, a step may exceed the max that the output is relative to.
  static constexpr float kSlack = 24;

  // Even lanes keep what is the same across a quad for the upper row, and odd ones for the lower, to save
  // registers.
  DEVICE static float of_my_half(float upper, float lower) { return ptx::lane() % 2 ? lower : upper; }
  DEVICE static float of_half(float mine, int half) { return __shfl_sync(ptx::kAllLanes, mine, half, 4); }

  // Otherwise the step's maximum is taken off after scaling, at no cost but with a rounding.
  DEVICE bool must_subtract_first(int half) const {
    return mode_ == Mode::stats || !is_moderate(offset_[half]);
  }

  DEVICE bool outgrows_max(float step_max, int half) const {
    return (step_max - max_[half]) * to_log2_[half] > kSlack;
  }

  template <int kSize>
  DEVICE void adjust(const float (&step_max)[2], Scores& scores, float (&output)[kSize]) {
    float factor[2], subtrahend[2];
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const float max = outgrows_max(step_max[half], half) ? step_max[half] : max_[half];
      factor[half] = rescale_factor(max_[half], max, to_log2_[half]);
      max_[half] = max;
      exact_sum_[half] *= factor[half];
      const bool subtracts = must_subtract_first(half);
      subtrahend[half] = !subtracts || step_max[half] == ATTNGEN_MINUS_INFINITY ? 0.f : step_max[half];
      if (subtracts) offset_[half] = 0;
    }
    sum_ *= of_my_half(factor[0], factor[1]);
    UNROLL
    for (int i = 0; i < kSize; ++i) output[i] *= factor[i / 2 % 2];
    if (!__any_sync(ptx::kAllLanes, subtrahend[0] != 0 || subtrahend[1] != 0)) return;
    UNROLL
    for (int i = 0; i < kKeys / 2; ++i) scores[i] -= subtrahend[i / 2 % 2];
  }

  // Calls `word(half, a, b, c, d)` with the four scores whose weights share a register of the left operand.
  template <class Word>
  DEVICE static void pack(Weights& weights, const Scores& scores, Word word) {
    UNROLL
    for (int i = 0; i < kKeys / 8; ++i) {
      const float* first = &scores[i / 2 * 8 + i % 2 * 2];
      weights[i / 4][i % 4] = word(i % 2, first[0], first[1], first[4], first[5]);
    }
  }

  template <bool kSums>
  DEVICE void by_exp2(Weights& weights, const Scores& scores) {
    const float shift[] = {kHeadroom - offset_[0], kHeadroom - offset_[1]};
    float sums[2] = {};
    pack(weights, scores, [&](int half, float a, float b, float c, float d) {
      const auto weight = [&](float score) { return ptx::exp2(fmaf(score, to_log2_[half], shift[half])); };
      const float4 four = {weight(a), weight(b), weight(c), weight(d)};
      if (kSums) sums[half] += (four.x + four.y) + (four.z + four.w);
      return ptx::pack_e4m3(four);
    });
    if constexpr (kSums) {
      UNROLL
      for (int half = 0; half < 2; ++half) exact_sum_[half] = fmaf(sums[half], gain_[half], exact_sum_[half]);
    }
  }

  // An e4m3 code is nearly 8 * (log2(value) + 7). Taking it to be just that needs no exponential, and is off
  // by up to 3% more than rounding is.
  DEVICE void read_off_codes(Weights& weights, const Scores& scores) const {
    constexpr float kLargestCode = 8 * (kHeadroom + 7), kCentring = 0.46f, kUnitsPlace = 1 << 23;
    const float slope[] = {to_log2_[0] * (8 / kLargestCode), to_log2_[1] * (8 / kLargestCode)};
    const float shift[] = {1 - kCentring / kLargestCode - offset_[0] * (8 / kLargestCode),
                           1 - kCentring / kLargestCode - offset_[1] * (8 / kLargestCode)};
    pack(weights, scores, [&](int half, float a, float b, float c, float d) {
      const auto code = [&](float score) {
        return __float_as_uint(
            fmaf(__saturatef(fmaf(score, slope[half], shift[half])), kLargestCode, kUnitsPlace));
      };
      return ptx::permute_bytes(code(b) * 256 + code(a), code(d) * 256 + code(c), 0x5410);
    });
  }

  Mode mode_;
  float to_log2_[2];
  float max_[2] = {ATTNGEN_MINUS_INFINITY, ATTNGEN_MINUS_INFINITY};
  float true_max_ = ATTNGEN_MINUS_INFINITY, sum_ = 0;  // of this lane's half
  float exact_sum_[2] = {};                            // over this lane's columns only
  float offset_[2], gain_[2];                          // of the current step
};

}  // namespace attngen::prefill::hopper
