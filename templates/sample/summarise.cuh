// The first launch: what the choice needs to know of each span.
#pragma once

#include "sample/block.cuh"
#include "sample/options.cuh"
#include "sample/spans.cuh"

namespace attngen::sample {

// Finite even in a span of -inf, so that it can be subtracted.
DEVICE float finite_peak(Level peak) { return fmaxf(value_of(peak), -FLT_MAX); }

DEVICE Level span_peak(const LaneLogits& x) {
  float peak = x[0];
  UNROLL
  for (int i = 1; i < kLaneTokens; ++i) asm("max.NaN.f32 %0, %0, %1;" : "+f"(peak) : "f"(x[i]));
  return __reduce_max_sync(ptx::kAllLanes, level_of(peak));
}

DEVICE void draw_from_span(const Options& options, const LaneLogits& x, int span, float peak,
                           SpanDraw& draw) {
  float exponents[kLaneTokens], mass = 0;
  UNROLL
  for (int i = 0; i < kLaneTokens; ++i) mass += ptx::exp2(exponents[i] = options.exponent(x[i], peak));
  mass = warp_sum(mass);
  if (options.uses_list()) {
    if (ptx::lane() == 0) draw.mass = mass;
    return;
  }
  const Chunk words = options.random_words(first_token(span));
  float score = -INFINITY, logit = x[0];
  int index = 0;
  UNROLL
  for (int i = 0; i < kLaneTokens; ++i)
    if (const float other = exponents[i] + gumbel(words.words[i]); other > score)
      score = other, logit = x[i], index = i;
  const Level level = level_of(score);
  const unsigned winners = __ballot_sync(ptx::kAllLanes, level == __reduce_max_sync(ptx::kAllLanes, level));
  if (ptx::lane() == __ffs(winners) - 1)
    draw = {rank_of(level_of(logit), first_token(span) + index), score, mass};
}

DEVICE void summarise(const Options& options, const Segment& segment, LaneLogits (&x)[kWarpSpans],
                      const Summaries& all) {
  const Summaries summaries = all.of(segment.row);
  Level peaks[kWarpSpans];
  UNROLL
  for (int s = 0; s < kWarpSpans; ++s) {
    normalise(x[s]);
    peaks[s] = span_peak(x[s]);
    if (ptx::lane() == 0 && segment.spans[s] < summaries.spans) summaries.peaks[segment.spans[s]] = peaks[s];
  }
  if (options.uses_list() && !options.wants_log_prob) return;
  UNROLL
  for (int s = 0; s < kWarpSpans; ++s)
    if (const int span = segment.spans[s]; span < summaries.spans)
      draw_from_span(options, x[s], span, finite_peak(peaks[s]), summaries.draws[span]);
}

}  // namespace attngen::sample
