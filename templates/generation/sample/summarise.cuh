// The first launch: what the second needs to know of each span. Summaries has the formulas.
#pragma once

#include "generation/sample/options.cuh"
#include "generation/sample/spans.cuh"

namespace attngen::sample {

// Finite even in a span of -inf, so that it can be subtracted.
DEVICE float finite_maximum(OrderedBits maximum) { return fmaxf(from_ordered(maximum), -FLT_MAX); }

DEVICE OrderedBits span_maximum(const LaneLogits& x) {
  float maximum = x[0];
  UNROLL
  for (int i = 1; i < kLaneTokens; ++i) asm("max.NaN.f32 %0, %0, %1;" : "+f"(maximum) : "f"(x[i]));
  return __reduce_max_sync(ptx::kAllLanes, to_ordered(maximum));
}

// In fixed point, which a warp sums in one instruction.
DEVICE float span_mass(const Options& options, const LaneLogits& x, float maximum) {
  constexpr float kOne = 1 << 24;
  float mass = 0;
  UNROLL
  for (int i = 0; i < kLaneTokens; ++i) mass += ptx::exp2(options.exponent(x[i], maximum));
  return __reduce_add_sync(ptx::kAllLanes, __float2uint_rn(mass * kOne)) * (1 / kOne);
}

DEVICE float span_score_bound(const Options& options, const LaneLogits& x, float maximum, int span) {
  const Chunk words = options.random_words(first_token(span));
  float bound = -INFINITY;
  UNROLL
  for (int i = 0; i < kLaneTokens; ++i)
    bound = fmaxf(bound, options.exponent(x[i], maximum) + gumbel_bound(words.words[i]));
  return from_ordered(__reduce_max_sync(ptx::kAllLanes, to_ordered(bound))) + kBoundOffset;
}

DEVICE void summarise(const Options& options, const Segment& segment, LaneLogits (&x)[kWarpSpans],
                      const Summaries& all) {
  const Summaries summaries = all.of(segment.row);
  // Lane s writes what `of_span(s)` gives.
  const auto write = [&](auto* values, auto of_span) {
    auto mine = of_span(0);
    UNROLL
    for (int s = 1; s < kWarpSpans; ++s)
      if (const auto value = of_span(s); ptx::lane() == s) mine = value;
    if (const int span = segment.spans[0] + ptx::lane(); ptx::lane() < kWarpSpans && span < summaries.spans)
      values[span] = mine;
  };
  OrderedBits maxima[kWarpSpans];
  write(summaries.maxima(), [&](int s) { return normalise(x[s]), maxima[s] = span_maximum(x[s]); });
  if (options.needs_masses())
    write(summaries.masses(), [&](int s) { return span_mass(options, x[s], finite_maximum(maxima[s])); });
  if (!options.uses_list())
    write(summaries.score_bounds(), [&](int s) {
      return span_score_bound(options, x[s], finite_maximum(maxima[s]), segment.spans[s]);
    });
}

}  // namespace attngen::sample
