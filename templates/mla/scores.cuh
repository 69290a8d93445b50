// What both back ends do to scores before the softmax: scale, cap and mask them.
#pragma once

#include "device/softmax.cuh"
#include "mla/problem.h"

namespace attngen::mla {

template <class Config>
DEVICE float cache_scale(const Problem& problem) {
  return Config::kKvDtype == KvDtype::fp8 && problem.cache_scale ? __ldg(problem.cache_scale) : 1.f;
}

// A factor for scores of real keys, as one for scores of stored keys.
template <class Config>
DEVICE float for_stored_keys(const Problem& problem, float factor) {
  if (Config::kKvDtype != KvDtype::fp8) return factor;
  return fminf(fmaxf(factor * cache_scale<Config>(problem), FLT_MIN), FLT_MAX);
}

template <class Config>
DEVICE float scores_to_log2(const Problem& problem) {
  return problem.has_softcap() ? problem.to_log2 : for_stored_keys<Config>(problem, problem.to_log2);
}

// S = tanh(S scale / softcap). The factor softcap is in `to_log2`.
template <class Config, int kSize>
DEVICE void cap_scores(const Problem& problem, float (&scores)[kSize]) {
  if (!problem.has_softcap()) return;
  const float to_tanh = for_stored_keys<Config>(problem, problem.to_tanh);
  UNROLL
  for (float& score : scores) score = ptx::tanh(score * to_tanh);
}

// A bit for each of 32 keys that comes before number `end`.
DEVICE uint32_t keys_before(int end) { return __funnelshift_lc(~0u, 0, greater(end, 0)); }

// For one row and up to 32 keys:  S[key] = -inf  unless the key is `present` and key < visible_keys.
template <int kKeys = 32>
DEVICE void mask_keys(float* scores, int lane, int half, uint32_t present, int visible_keys) {
  const uint32_t visible = (present & keys_before(visible_keys)) >> fragment::column(lane, 0);
  UNROLL
  for (int slot = 0; slot < kKeys / 4; ++slot) {
    float& score = scores[fragment::element(half, slot)];
    if (!(visible >> fragment::column(0, slot) & 1)) score = ATTNGEN_MINUS_INFINITY;
  }
}

}  // namespace attngen::mla
