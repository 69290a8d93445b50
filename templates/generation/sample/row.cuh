// One block's passes over a summarised row.
#pragma once

#include "device/ptx/shared.cuh"
#include "generation/sample/block.cuh"
#include "generation/sample/summarise.cuh"

namespace attngen::sample {

DEVICE auto& span_queues() {
  __shared__ __align__(16) int queues[kChoiceWarps][kWarpLanes];
  return queues;
}

// A warp has the loads of kLoads spans in flight.
template <int kLoads>
struct Row {
  const Logits& logits;
  int index;
  Summaries summaries;
  const Options& options;
  bool is_paired;     // with a block that takes the same steps, and half of each pass for a mass
  float maximum = 0;  // the greatest logit

  DEVICE float exponent(float logit) const { return options.exponent(logit, maximum); }
  DEVICE float mass(float logit) const { return ptx::exp2(exponent(logit)); }

  // No token of the span has a greater key.
  DEVICE SortKey key_bound(int span) const {
    return sort_key_of_bits(summaries.maxima()[span], span * kSpanTokens);
  }

  template <class F>
  DEVICE void for_each_span(F f) const {
    NO_UNROLL
    for (int span = threadIdx.x; span < summaries.spans; span += kChoiceThreads) f(span);
  }

  // Loads the spans that are `wanted`, kSpans at once, and calls f(first token, logits) in every lane.
  template <int kSpans, class Wanted, class F>
  DEVICE void read_spans(Wanted wanted, F f) const {
    auto& queue = span_queues();
    // Likely tokens tend to have neighbouring ids, so short runs of spans are dealt to the warps.
    const int first_span =
        (ptx::lane() / kWarpSpans * kChoiceWarps + warp()) * kWarpSpans + ptx::lane() % kWarpSpans;
    NO_UNROLL
    for (int base = 0; base < summaries.spans; base += kChoiceThreads) {
      const int mine = base + first_span;
      const bool is_wanted = mine < summaries.spans && wanted(mine);
      const unsigned lanes = __ballot_sync(ptx::kAllLanes, is_wanted);
      // The wanted spans in order, and then empty ones.
      const int count = __popc(lanes), lower = __popc(lanes & ((1u << ptx::lane()) - 1));
      __syncwarp();
      queue[warp()][is_wanted ? lower : count + ptx::lane() - lower] = is_wanted ? mine : summaries.spans;
      __syncwarp();
      NO_UNROLL
      for (int next = 0; next < count; next += kSpans) {
        int spans[kSpans];
        UNROLL
        for (int s = 0; s < kSpans; ++s) spans[s] = queue[warp()][next + s];
        LaneLogits x[kSpans];
        load_spans(logits, index, spans, x);
        UNROLL
        for (int s = 0; s < kSpans; ++s) {
          normalise(x[s]);
          f(first_token(spans[s]), x[s]);
        }
      }
    }
  }

  // Calls f(token, logit) for each token that reaches the threshold.
  template <class F>
  DEVICE void for_each_token(SortKey threshold, F f) const {
    const auto wanted = [&](int span) { return key_bound(span) >= threshold; };
    read_spans<kLoads>(wanted, [&](int first, const LaneLogits& x) {
      UNROLL
      for (int i = 0; i < kLaneTokens; ++i)
        if (reaches(x[i], first + i, threshold)) f(first + i, x[i]);
    });
  }

  // Each pass over them would otherwise wait for L2 again.
  DEVICE void prefetch_summaries() const {
    for_each_span([&](int span) {
      ptx::prefetch_to_l1(summaries.masses() + span);
      ptx::prefetch_to_l1(summaries.score_bounds() + span);
    });
  }

  DEVICE float find_maximum() const {
    OrderedBits bits = 0;
    for_each_span([&](int span) { bits = greater(bits, summaries.maxima()[span]); });
    return from_ordered(block_max(bits));
  }

  // Of all spans that may have a token that reaches the threshold. The summaries must have masses.
  DEVICE float mass_of_spans(SortKey threshold) const {
    float sum = 0;
    for_each_span([&](int span) {
      if (key_bound(span) >= threshold)
        sum += summaries.masses()[span] * mass(finite_maximum(summaries.maxima()[span]));
    });
    return block_sum(sum);
  }

  // The sum of 2^exponent over the tokens that reach the threshold.
  // A lone block sums by halves too, so that its result has the same bits.
  DEVICE float mass_from(SortKey threshold) const {
    const bool shares = ptx::kHasClusters && is_paired;
    float sum = 0;
    NO_UNROLL
    for (int half = 0; half < 2; ++half)
      if (!shares || half == ptx::block_rank()) sum += own_mass_in_half(threshold, half);
    return block_sum(shares ? pair_sum(sum) : sum);
  }

  // This pass may read the whole row, and is bound by its instructions. So a lane settles ties for its four
  // tokens at once, unless the threshold's token lies among them.
  DEVICE float own_mass_in_half(SortKey threshold, int half) const {
    const float tied = logit_of(threshold), just_below = nextafterf(tied, -INFINITY), scale = options.scale;
    const uint32_t last_tied = token_of(threshold);
    float sum = 0;
    // Before the pass, which pushes the draw's logits out of L1.
    if (const uint32_t token = last_tied / kLaneTokens * kLaneTokens + threadIdx.x;
        half == 0 && token <= last_tied && threadIdx.x < kLaneTokens &&
        last_tied % kLaneTokens < kLaneTokens - 1 && token < logits.vocab) {
      if (load_logit(logits, index, token) == tied) sum += mass(tied);
    }
    const auto half_of = [](uint32_t span) { return span / (kChoiceWarps * kWarpSpans) % 2; };
    const auto wanted = [&](int span) { return half_of(span) == half && key_bound(span) >= threshold; };
    read_spans<kLoads>(wanted, [&](uint32_t first, const LaneLogits& x) {
      const float least = first + (kLaneTokens - 1) <= last_tied ? just_below : tied;
      UNROLL
      for (const float logit : x) {
        const float mass = ptx::exp2(__fmul_rn(logit - maximum, scale));
        if (logit > least) sum += mass;
      }
    });
    return sum;
  }

  // Whether the tokens that reach the threshold have this much mass. Often even their spans have less.
  DEVICE bool has_mass(SortKey threshold, float wanted) const {
    return (options.top_k || mass_of_spans(threshold) >= wanted) && mass_from(threshold) >= wanted;
  }

  // At least k tokens reach it, since that many spans each hold one that does. It reads no logit.
  DEVICE SortKey threshold_by_maxima(int k) const {
    if (k > summaries.spans) return kLowestFinite;
    return radix_select(kLowestFinite, k, k + k / 4 + 16, [&](SortKey threshold, auto f) {
      for_each_span([&](int span) {
        if (const SortKey key = key_bound(span) - (kSpanTokens - 1); key >= threshold) f(key);
      });
    });
  }

  DEVICE SortKey threshold_by_tokens(SortKey known, int least, int most) const {
    return radix_select(known, least, most, [&](SortKey threshold, auto f) {
      for_each_token(threshold, [&](int token, float logit) { f(sort_key(logit, token)); });
    });
  }

  // p >= min_p * max p,  that is,  logit >= maximum + log2(min_p) / scale
  DEVICE SortKey threshold_by_min_p() const {
    if (!(options.min_p > 0)) return kLowestFinite;
    const float logit = __fadd_ru(maximum, log2f(options.min_p) * ptx::reciprocal(options.scale));
    return greater(kLowestFinite, SortKey{to_ordered(logit)} << 32);
  }
};

}  // namespace attngen::sample
