// The end of a row: its result, or its part of a split request's.
#pragma once

#include "mla/bad_values.cuh"

namespace attngen::mla {

// Adds the sink to the row's sum, and returns what O must be multiplied by:  cache_scale / sum.
// Of the threads that share a row, one `writes_softmax`:  LSE = (max + log2 sum) ln 2.
template <class Config>
DEVICE float normalize(const Problem& problem, const Query& query, RowTotal keys, bool writes_softmax) {
  RowTotal all = keys;
  float factor = 1;
  if (problem.sinks.data) {
    const float sink = problem.sinks.at(0, query.head) * kLog2E;
    all.max = fmaxf(keys.max, sink);
    factor = rescale_factor(keys.max, all.max);
    all.sum = keys.sum * factor + (sink == ATTNGEN_MINUS_INFINITY ? 0.f : rescale_factor(sink, all.max));
  }
  const RowTotal reported = problem.softmax_omits_sinks ? keys : all;
  const float max_score = isnan(reported.sum) ? NAN : reported.max * kLn2;
  if (writes_softmax && problem.lse.data) {
    const float lse = (reported.max + ptx::log2(reported.sum)) * kLn2;
    *reinterpret_cast<float*>(query.in(problem.lse)) = problem.flips_empty_lse && isinf(lse) ? INFINITY : lse;
    if (problem.max_scores.data) *reinterpret_cast<float*>(query.in(problem.max_scores)) = max_score;
  }
  if (writes_softmax && problem.stats.data) {
    float* stats = reinterpret_cast<float*>(query.in(problem.stats));
    stats[0] = max_score;
    stats[1] = reported.sum;
  }
  return keys.sum == 0 ? 0.f : factor * cache_scale<Config>(problem) * ptx::reciprocal(all.sum);
}

// Ends the softmax of this lane's two of the 16 rows from `first_row` on, and returns what their outputs
// must be multiplied by. A `slot` of -1 means the final result. The whole warp calls this.
template <class Config>
DEVICE float2 end_rows(const Params& params, int unit, int slot, int first_row, int lane,
                       const OnlineSoftmax<Config::kDtype>& softmax, bool is_bad, bool writes_softmax) {
  const Problem& problem = params.problem;
  const bool reports_maximum = problem.stats.data || problem.max_scores.data;
  const auto end_row = [&](int half) {
    float factor, unused;
    RowTotal total = softmax.total(half, scores_to_log2<Config>(problem), reports_maximum, factor);
    if (is_bad) total.sum = NAN;
    const float max_score = slot < 0 ? 0.f : softmax.total(half, 1.f, false, unused).max;
    const int row = first_row + fragment::row(lane, half);
    const Query query = problem.unit_query(unit, row);
    if (!query.exists()) return 0.f;
    if (slot < 0) return factor * normalize<Config>(problem, query, total, writes_softmax);
    if (writes_softmax)
      params.parts.totals[params.partial_row(slot, row)] = {total.max, total.sum, factor, max_score};
    return 1.f;
  };
  if (is_bad) report_bad_request(params, problem.owner(unit), cache_scale<Config>(problem));
  return {end_row(0), end_row(1)};
}

DEVICE Angle angle_of_lane(Angle own, int source) {
  return {__shfl_sync(ptx::kAllLanes, own.cos, source), __shfl_sync(ptx::kAllLanes, own.sin, source)};
}

constexpr int kPartValueBytes = kKnowsPacks ? 4 : 2;

template <class Config>
DEVICE char* part_output(const Parts& parts, int partial_row) {
  return parts.outputs + int64_t{partial_row} * (Config::kLatentDim * kPartValueBytes);
}

// Where a row of a tile goes: to the result or, with a slot, to a part.
struct RowTarget {
  char* start;  // null if the row holds no query
  int partial_row;
};

template <class Config>
DEVICE RowTarget target_of(const Params& params, int unit, int slot, int row) {
  const Query query = params.problem.unit_query(unit, row);
  const int partial_row = params.partial_row(slot, row);
  return {!query.exists() ? nullptr
          : slot >= 0     ? part_output<Config>(params.parts, partial_row)
                          : query.in(params.problem.out),
          partial_row};
}

// The largest magnitude among the first `channels` of one of a quad's two rows. The whole warp calls this.
template <int kSize>
DEVICE float largest_in_row(const float (&output)[kSize], int half, int channels) {
  float largest = 0;
  UNROLL
  for (int i = 0; i < kSize / 2; ++i) {
    if (i / 2 * 8 < channels) largest = fmaxf(largest, fabsf(output[fragment::element(half, i)]));
  }
  return ptx::quad_max(largest);
}

// Returns the power of two that brings a share of a part's output, with magnitudes up to `largest`, high into
// the range of float16. One of the threads that hold the share `keeps` its inverse.
DEVICE float scale_part(const Parts& parts, const RowTarget& target, int share, float largest, bool keeps) {
  constexpr int kBias = 127, kMantissaBits = 23, kTopExponent = 14;
  const auto power_of_two = [](int exponent) { return __uint_as_float((kBias + exponent) << kMantissaBits); };
  const int excess = clamp(int(__float_as_uint(largest) >> kMantissaBits), 16, 254) - kBias - kTopExponent;
  if (keeps && target.start)
    parts.scales[target.partial_row * Parts::kMostShares + share] = power_of_two(excess);
  return power_of_two(-excess);
}

template <class Config>
DEVICE uint32_t pack_output(float low, float high, bool is_part) {
  return Config::kDtype != Dtype::fp16 && is_part ? ptx::pack<Dtype::fp16>(low, high)
                                                  : pack_results<Config::kDtype>(low, high);
}

// Only a part is read again soon.
DEVICE void store_output(void* target, const uint32_t (&words)[4], bool is_part) {
  const uint4 chunk{words[0], words[1], words[2], words[3]};
  is_part ? __stcg(static_cast<uint4*>(target), chunk) : __stcs(static_cast<uint4*>(target), chunk);
}

// Stores the first `channels` channels of this lane's two rows, as those from `first_channel` on.
template <class Config, int kSize>
DEVICE void store_rows(const Params& params, int unit, int slot, int first_row, int lane,
                       const float (&output)[kSize], float2 factors, int first_channel, int channels) {
  const int quad_lane = lane % 4;
  const bool is_part = slot >= 0;
  char* starts[2];
  UNROLL
  for (int half = 0; half < 2; ++half) {
    const RowTarget target = target_of<Config>(params, unit, slot, first_row + fragment::row(lane, half));
    starts[half] = target.start;
    if (!is_part || kKnowsPacks) continue;
    (half ? factors.y : factors.x) = scale_part(params.parts, target, first_channel / (2 * kSize),
                                                largest_in_row(output, half, channels), quad_lane == 0);
  }
  if (is_part && kKnowsPacks) {
    UNROLL
    for (int i = 0; i < kSize; i += 2) {
      float2* const start = reinterpret_cast<float2*>(starts[i / 2 % 2]);
      if (const int channel = i / 4 * 8; start && channel < channels)
        __stcg(start + (first_channel + channel) / 2 + quad_lane, {output[i], output[i + 1]});
    }
    return;
  }
  // The rows of a sparse call share a position, so each lane finds one angle for all.
  constexpr int kFirstRotated = kSize / 4 - 2 * InverseRope::kMostFrequencies / 8;
  const bool rotates =
      !is_part && params.problem.rotates_back() && first_channel + channels == Config::kLatentDim;
  const Angle own_angle =
      rotates ? params.problem.inverse_rope.angle(params.problem.position_of(unit), lane) : Angle{};
  UNROLL
  for (int chunk = 0; chunk < kSize / 4; chunk += 4) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const float factor = half ? factors.y : factors.x;
      uint32_t words[4] = {};
      UNROLL
      for (int i = 0; i < 4 && chunk + i < kSize / 4; ++i) {
        const float* pair = output + fragment::element(half, 2 * (chunk + i));
        float x = pair[0] * factor, y = pair[1] * factor;
        if (chunk >= kFirstRotated && rotates) {
          angle_of_lane(own_angle, 4 * (chunk + i - kFirstRotated) + quad_lane).undo(x, y);
        }
        words[i] = pack_output<Config>(x, y, is_part);
      }
      ptx::quad_transpose(words);
      uint4* start = reinterpret_cast<uint4*>(starts[half]);
      if (start && (8 * (chunk + 3) < channels || 8 * (chunk + quad_lane) < channels))
        store_output(start + first_channel / 8 + quad_lane + chunk, words, is_part);
    }
  }
}

}  // namespace attngen::mla
