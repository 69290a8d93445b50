// One row's options, and its random numbers.
//
// A draw from softmax(logit / temperature) is made by the Gumbel-max trick, in base 2:
//   score = scale * (logit - maximum) + noise,   token = argmax score, over the tokens that pass the filters
// The noise belongs to the token, so the result does not depend on how that argmax is found.
#pragma once

#include <cfloat>

#include "device/ptx/numbers.cuh"
#include "generation/sample/philox.h"
#include "generation/sample/problem.h"

namespace attngen::sample {

struct Options {
  float scale;  // from logits to base-2 exponents
  int top_k;    // 0 is off
  float top_p, min_p;
  uint64_t seed, offset;
  bool wants_log_prob;
  bool is_bad;  // the row gets no token

  Options() = default;
  // Values out of range do no harm to the first launch. The second reports them.
  DEVICE Options(float temperature, int k, float top_p, float min_p, uint64_t seed, uint64_t offset,
                 bool wants_log_prob, int vocab)
      : scale(temperature > 0 ? clamp(__fdividef(kLog2E, temperature), FLT_MIN, FLT_MAX) : kLog2E),
        top_k(temperature > 0 && top_p > FLT_MIN ? (0 < k && k < vocab ? k : 0) : 1),
        top_p(top_p),
        min_p(min_p),
        seed(seed),
        offset(offset),
        wants_log_prob(wants_log_prob),
        is_bad(false) {}

  // Whether the top k fit a list with a thread for each.
  DEVICE bool uses_list() const { return 0 < top_k && top_k <= kChoiceThreads; }
  DEVICE bool needs_masses() const { return wants_log_prob || (!top_k && top_p < 1); }

  DEVICE float exponent(float logit, float maximum) const { return __fmul_rn(logit - maximum, scale); }
  DEVICE Chunk random_words(uint32_t token) const { return philox(seed, token / kLaneTokens, offset); }
};

// noise = -log2(-ln(1 - u)), for a uniform u. Small uniforms are the ones that win, and keep their precision.
DEVICE float gumbel(uint32_t word) {
  const float u = fminf(fmaf(float(word), 0x1p-32f, 0x1p-33f), 1 - 0x1p-24f);
  const float series = u * fmaf(u, fmaf(u, fmaf(u, 1 / 4.f, 1 / 3.f), 1 / 2.f), 1.f);
  const float exponential = u < 1 / 32.f ? series : -kLn2 * ptx::log2(1 - u);
  return -ptx::log2(exponential);
}

// Cheaper, and never less than gumbel(word) - kBoundOffset. It is tight for the noise that wins.
DEVICE float gumbel_bound(uint32_t word) { return -ptx::log2(float(word) + 0.5f); }
constexpr float kBoundOffset = 32 + 1 / 256.f;  // the fraction covers rounding

}  // namespace attngen::sample
