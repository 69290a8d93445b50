// What both back ends do to a row: hide keys from it, and end it.
#pragma once

#include "device/softmax.cuh"
#include "mla/bad_values.cuh"
#include "mla/params.h"

namespace attngen::mla {

template <class Config>
DEVICE float cache_scale(const Problem& problem) {
  return Config::kKvDtype == KvDtype::fp8 && problem.cache_scale ? __ldg(problem.cache_scale) : 1.f;
}

template <class Config>
DEVICE float scores_to_log2(const Problem& problem) {
  if (Config::kKvDtype != KvDtype::fp8) return problem.to_log2;
  return fminf(fmaxf(problem.to_log2 * cache_scale<Config>(problem), FLT_MIN), FLT_MAX);
}

// What is known before any page is looked up.
template <class Config>
DEVICE bool starts_bad(const Problem& problem, KeyCounts keys) {
  return keys.is_bad || !is_positive_and_finite(cache_scale<Config>(problem));
}

// A bit for each of 32 keys that comes before number `end`.
DEVICE uint32_t keys_before(int end) { return __funnelshift_lc(~0u, 0, greater(end, 0)); }

DEVICE bool lacks_keys(uint32_t present, int required) { return keys_before(required) & ~present; }

// Keeps the scores of those of 32 keys that are `present` and below `horizon`, which counts from the first.
DEVICE void hide_keys(float* sixteen_scores, int lane, int half, uint32_t present, int horizon) {
  const uint32_t visible = (present & keys_before(horizon)) >> fragment::column(lane, 0);
  UNROLL
  for (int slot = 0; slot < 8; ++slot) {
    float& score = sixteen_scores[fragment::element(half, slot)];
    if (!(visible >> fragment::column(0, slot) & 1)) score = ATTNGEN_MINUS_INFINITY;
  }
}

// Counts the sink, and returns what the weighted sum of stored values must be multiplied by. Of the threads
// that share a row, one `writes_softmax`.
template <class Config>
DEVICE float normalize(const Problem& problem, const Query& query, RowTotal keys, bool writes_softmax) {
  RowTotal all = keys;
  float share = 1;
  if (problem.sinks.data) {
    const float sink = problem.sinks.at(0, query.head) * kLog2E;
    all.max = fmaxf(keys.max, sink);
    share = rescale_factor(keys.max, all.max);
    all.sum = keys.sum * share + (sink == ATTNGEN_MINUS_INFINITY ? 0.f : rescale_factor(sink, all.max));
  }
  const RowTotal told = problem.softmax_omits_sinks ? keys : all;
  if (writes_softmax && problem.lse.data) {
    *reinterpret_cast<float*>(query.in(problem.lse)) = (told.max + ptx::log2(told.sum)) * kLn2;
  }
  if (writes_softmax && problem.stats.data) {
    float* stats = reinterpret_cast<float*>(query.in(problem.stats));
    stats[0] = isnan(told.sum) ? NAN : told.max * kLn2;
    stats[1] = told.sum;
  }
  return keys.sum == 0 ? 0.f : share * cache_scale<Config>(problem) * ptx::reciprocal(all.sum);
}

// Ends the softmax of this lane's two of the 16 rows from `first_row` on, and returns what their weighted
// values must be multiplied by. A `slot` of -1 means the final result. The whole warp calls this.
template <class Config>
DEVICE float2 end_rows(const Params& params, int request, int slot, int first_row, int lane,
                       const OnlineSoftmax<Config::kDtype>& softmax, bool is_bad, bool writes_softmax) {
  const Problem& problem = params.problem;
  const auto end_row = [&](int half) {
    float factor, unused;
    RowTotal total = softmax.total(half, scores_to_log2<Config>(problem), problem.stats.data, factor);
    if (is_bad) total.sum = NAN;
    const float top_score = slot < 0 ? 0.f : softmax.total(half, 1.f, false, unused).max;
    const int row = first_row + fragment::row(lane, half);
    const Query query = problem.query(request, row);
    if (!query.exists()) return 0.f;
    if (slot < 0) return factor * normalize<Config>(problem, query, total, writes_softmax);
    if (writes_softmax)
      params.totals[params.partial_row(slot, row)] = {total.max, total.sum, factor, top_score};
    return 1.f;
  };
  if (is_bad) report_bad_request(params, request, cache_scale<Config>(problem));
  return {end_row(0), end_row(1)};
}

// Stores the first `channels` channels of this lane's two rows, as those from `first_channel` on.
template <class Config, int kSize>
DEVICE void store_rows(const Params& params, int request, int slot, int first_row, int lane,
                       const float (&output)[kSize], float2 factors, int first_channel, int channels) {
  const int quad_lane = lane % 4;
  char* starts[2];
  UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + fragment::row(lane, half);
    const Query query = params.problem.query(request, row);
    float* sums = params.sums + int64_t{params.partial_row(slot, row)} * Config::kLatentDim;
    starts[half] = !query.exists() ? nullptr
                   : slot < 0      ? query.in(params.problem.out)
                                   : reinterpret_cast<char*>(sums);
  }
  if (slot >= 0) {
    UNROLL
    for (int i = 0; i < kSize; i += 2) {
      float2* start = reinterpret_cast<float2*>(starts[i / 2 % 2]);
      const int channel = i / 4 * 8;
      if (start && channel < channels)
        __stcg(start + (first_channel + channel) / 2 + quad_lane, {output[i], output[i + 1]});
    }
    return;
  }
  UNROLL
  for (int chunk = 0; chunk < kSize / 4; chunk += 4) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const float factor = half ? factors.y : factors.x;
      uint32_t words[4] = {};
      UNROLL
      for (int i = 0; i < 4 && chunk + i < kSize / 4; ++i) {
        const float* pair = output + fragment::element(half, 2 * (chunk + i));
        words[i] = pack_results<Config::kDtype>(pair[0] * factor, pair[1] * factor);
      }
      ptx::quad_transpose(words);
      uint4* start = reinterpret_cast<uint4*>(starts[half]);
      if (start && (8 * (chunk + 3) < channels || 8 * (chunk + quad_lane) < channels)) {
        __stcs(start + first_channel / 8 + quad_lane + chunk, {words[0], words[1], words[2], words[3]});
      }
    }
  }
}

}  // namespace attngen::mla
