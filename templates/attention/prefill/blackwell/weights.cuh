// From the scores of 16 rows to the words of their weights, as tensor memory takes a left operand.
#pragma once

#include "device/softmax.cuh"

namespace attngen::prefill::blackwell {

template <class Config>
class WideWeights {
 public:
  using Words = uint32_t[Config::kKeys / 4];

  // Gives what each row's output so far must be multiplied by.
  DEVICE void take_softmax(Words& words, float (&factors)[2], float (&scores)[Config::kKeys / 2],
                           float to_log2) {
    float ones[] = {1, 1, 1, 1};
    if (softmax_.update(scores, to_log2)) softmax_.rescale(ones);
    UNROLL
    for (int half = 0; half < 2; ++half) factors[half] = ones[fragment::element(half, 0)];
    UNROLL
    for (int i = 0; i < Config::kKeys / 4; ++i)
      words[i] = ptx::pack<Config::kDtype>(scores[2 * i], scores[2 * i + 1]);
  }

  DEVICE RowTotal total(int half, float to_log2, bool true_maximum, float& factor) const {
    return softmax_.total(half, to_log2, true_maximum, factor);
  }

 private:
  OnlineSoftmax<Config::kDtype> softmax_;
};

// Each step's weights are relative to that step's own row maximum, so that e4m3 loses none beside a larger
// one elsewhere. The output follows, up as well as down.
template <class Config>
class Fp8Weights {
 public:
  using Words = uint32_t[Config::kKeys / 8];

  DEVICE void take_softmax(Words& words, float (&factors)[2], float (&scores)[Config::kKeys / 2],
                           float to_log2) {
    float step_max[2];
    find_row_max(step_max, scores);
    UNROLL
    for (int half = 0; half < 2; ++half) {
      true_max_[half] = fmaxf(true_max_[half], step_max[half]);
      const float max = fmaxf(step_max[half], true_max_[half] - kDeepest * ptx::reciprocal(to_log2));
      factors[half] = rescale_factor(max_[half], max, to_log2);
      max_[half] = max;
      sum_[half] *= factors[half];
      rounded_sum_[half] *= factors[half];
    }
    UNROLL
    for (int i = 0; i < Config::kKeys / 8; ++i) {
      const int half = i % 2;
      const float max = max_[half] == ATTNGEN_MINUS_INFINITY ? 0.f : max_[half];
      const auto weight = [&](int slot) {
        return ptx::exp2(fmaf(scores[fragment::element(half, i / 2 * 4 + slot)] - max, to_log2, kHeadroom));
      };
      const float4 four = {weight(0), weight(1), weight(2), weight(3)};
      const uint32_t codes = ptx::pack_e4m3(four);
      sum_[half] += (four.x + four.y) + (four.z + four.w);
      rounded_sum_[half] += ptx::sum_e4m3(codes);
      words[i] = in_key_order(codes);
    }
  }

  // As OnlineSoftmax::total, always with the true maximum. It is the rounded weights that normalise the
  // output.
  DEVICE RowTotal total(int half, float to_log2, bool, float& factor) const {
    const float to_true_max = rescale_factor(max_[half], true_max_[half], to_log2) / (1 << kHeadroom);
    const float sum = ptx::quad_sum(sum_[half]) * to_true_max,
                rounded_sum = ptx::quad_sum(rounded_sum_[half]);
    factor = sum == 0 ? 0.f : sum * ptx::reciprocal(rounded_sum);
    return {true_max_[half] * to_log2, sum};
  }

 private:
  static constexpr int kHeadroom = 8;    // a step's largest weight is 2^8, as e4m3 ends at 448
  static constexpr float kDeepest = 30;  // how far, in base 2, the max follows a step below the row's maximum

  // Of 16 keys, lane t of a quad has 2t, 2t + 1, 2t + 8 and 2t + 9, and is to store 4t to 4t + 3.
  DEVICE static uint32_t in_key_order(uint32_t codes) {
    const int first = ptx::lane() % 2 * 2;
    return ptx::permute_bytes(__shfl_sync(ptx::kAllLanes, codes, first, 4),
                              __shfl_sync(ptx::kAllLanes, codes, first + 1, 4),
                              ptx::lane() % 4 < 2 ? 0x5410 : 0x7632);
  }

  float max_[2] = {ATTNGEN_MINUS_INFINITY, ATTNGEN_MINUS_INFINITY};
  float true_max_[2] = {ATTNGEN_MINUS_INFINITY, ATTNGEN_MINUS_INFINITY};
  float sum_[2] = {}, rounded_sum_[2] = {};  // over this lane's columns only
};

}  // namespace attngen::prefill::blackwell
