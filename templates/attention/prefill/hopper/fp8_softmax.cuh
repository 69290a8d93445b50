// The softmax of 16 rows whose weights are rounded to e4m3.
//
// Each step's weights are relative to that step's own row maximum, so none is lost beside a larger one
// elsewhere. The step's product is scaled back when it is added to the output, in float32.
#pragma once

#include "attention/prefill/hopper/fp8_weights.cuh"
#include "device/softmax.cuh"

namespace attngen::prefill::hopper {

template <int kKeys, bool kSparesExponentials>
class Fp8Softmax {
 public:
  using Scores = float[kKeys / 2];
  using Weights = uint32_t[kKeys / 32][4];

  // The rounded weights normalise the output. An LSE is better taken from the exact ones, and for stats
  // the largest of those must be exact to the last bit.
  enum class Mode { plain, fast, lse, stats };

  DEVICE Fp8Softmax(Mode mode, float upper_to_log2, float lower_to_log2)
      : mode_(mode), is_plain_(ptx::uniform(mode == Mode::plain)), to_log2_{upper_to_log2, lower_to_log2} {}

  // Finds the maxima of the step's rows, and lets the output follow them.
  template <int kSize>
  DEVICE void start_step(float (&step_max)[2], Scores& scores, float (&output)[kSize]) {
    UNROLL
    for (int half = 0; half < 2; ++half) step_max[half] = ptx::quad_max(largest_if_positive(scores, half));
    if (is_usual</*kNeedsPositive=*/true>(step_max)) return;
    mend_negative_max(step_max, scores);
    if (!is_usual<false>(step_max)) adjust(step_max, scores, output);
  }

  // Whether a step with these maxima can do without `start_step`. All lanes agree.
  template <bool kNeedsPositive>
  DEVICE bool is_usual(const float (&step_max)[2]) {
    bool unusual = false;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      offset_[half] = step_max[half] * to_log2_[half];
      unusual |= outgrows_max(step_max[half], half) | must_subtract_first(half) |
                 (kNeedsPositive & (offset_[half] < 0));
    }
    return !__any_sync(ptx::kAllLanes, unusual);
  }

  // Each of the step's equal blocks of keys has a scale.
  template <class Product, int kBlocks>
  DEVICE void exponentiate(Weights& weights, const Product (&products)[kKeys / 2], const float (&step_max)[2],
                           const float (&scales)[kBlocks]) {
    // Which of each eight words of a row do without exponentials. Sage's steps have less time for it.
    constexpr int kByParabola = !kSparesExponentials ? 0 : kBlocks > 1 ? 0b00010001 : 0b01001001;
    if (is_plain_) {
      pack(weights, products, step_max, scales, [](int word, float4 four, Exponent exponent) {
        return kByParabola >> word / 2 % 8 & 1 ? codes_by_parabola(four, exponent)
                                               : ptx::pack_e4m3(exact_weights(four, exponent));
      });
    } else if (mode_ == Mode::fast) {
      pack(weights, products, step_max, scales,
           [](int, float4 four, Exponent exponent) { return codes_read_off(four, exponent); });
    } else {
      exponentiate_and_sum(weights, products, step_max, scales);
    }
  }

  // The way that an LSE needs, which is right in every mode.
  template <class Product, int kBlocks>
  DEVICE void exponentiate_and_sum(Weights& weights, const Product (&products)[kKeys / 2],
                                   const float (&step_max)[2], const float (&scales)[kBlocks]) {
    float sums[2] = {};
    pack(weights, products, step_max, scales, [&](int word, float4 four, Exponent exponent) {
      const float4 exact = exact_weights(four, exponent);
      sums[word % 2] += (exact.x + exact.y) + (exact.z + exact.w);
      return ptx::pack_e4m3(exact);
    });
    UNROLL
    for (int half = 0; half < 2; ++half) exact_sum_[half] = fmaf(sums[half], gain_[half], exact_sum_[half]);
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
  // How far, in base 2, a step may exceed the max that the output is relative to.
  static constexpr float kSlack = 24;
  static constexpr float kMostOffset = 4096;  // as in is_moderate, but a NaN is not beyond it

  // Even lanes keep what is the same across a quad for the upper row, and odd ones for the lower, to save
  // registers.
  DEVICE static float of_my_half(float upper, float lower) { return ptx::lane() % 2 ? lower : upper; }
  DEVICE static float of_half(float mine, int half) { return __shfl_sync(ptx::kAllLanes, mine, half, 4); }

  // Otherwise the step's maximum is taken off after scaling, at no cost but with a rounding.
  DEVICE bool must_subtract_first(int half) const {
    return fabsf(offset_[half]) >= (mode_ == Mode::stats ? 0.f : kMostOffset);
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

  // Calls `codes(word, products, exponent)` with the four products whose weights share a register of the left
  // operand. Odd words are of the lower row.
  template <class Product, int kBlocks, class Codes>
  DEVICE void pack(Weights& weights, const Product (&products)[kKeys / 2], const float (&step_max)[2],
                   const float (&scales)[kBlocks], Codes codes) {
    UNROLL
    for (int word = 0; word < kKeys / 8; ++word) {
      const int half = word % 2;
      const Product* first = &products[word / 2 * 8 + half * 2];
      weights[word / 4][word % 4] =
          codes(word, float4{float(first[0]), float(first[1]), float(first[4]), float(first[5])},
                Exponent{scales[word * kBlocks / (kKeys / 8)] * to_log2_[half], kHeadroom - offset_[half]});
    }
    true_max_ = fmaxf(true_max_, of_my_half(step_max[0], step_max[1]));
    UNROLL
    for (int half = 0; half < 2; ++half)  // the bound also catches the NaN of a row that has seen no key yet
      gain_[half] = ptx::exp2(fminf((step_max[half] - max_[half]) * to_log2_[half], kSlack));
  }

  Mode mode_;
  bool is_plain_;  // apart, as a test of three modes compiles to a slow indirect jump
  float to_log2_[2];
  float max_[2] = {ATTNGEN_MINUS_INFINITY, ATTNGEN_MINUS_INFINITY};
  float true_max_ = ATTNGEN_MINUS_INFINITY, sum_ = 0;  // of this lane's half
  float exact_sum_[2] = {};                            // over this lane's columns only
  float offset_[2], gain_[2];                          // of the current step
};

}  // namespace attngen::prefill::hopper
