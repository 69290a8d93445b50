// The second launch: one block filters a row, and draws its token.
#pragma once

#include "generation/sample/finding.h"
#include "generation/sample/row.cuh"

namespace attngen::sample {

constexpr int kSpareCandidates = 256;  // sorting this many more is quicker than narrowing them down
// Below the best score bound. A margin of m takes in about 2^m spans, and a warp reads its own one by one.
constexpr float kFirstMargin = 1, kSecondMargin = 5;

// Of the tokens that a thread has seen, the one with the best score.
struct Argmax {
  SortKey by_score = 0, by_logit = 0;

  DEVICE void add(float score, SortKey key) {
    if (const SortKey other = sort_key(score, token_of(key)); other > by_score)
      by_score = other, by_logit = key;
  }
  DEVICE SortKey best_by_score() const { return block_max(by_score); }
  DEVICE SortKey winner(SortKey best) const { return block_max(by_score == best ? by_logit : 0); }
};

// Fills the list in any order, and returns how many tokens reach the threshold, even if they do not fit.
template <class Row>
DEVICE int list_candidates(const Row& row, SortKey threshold, SortKey (&list)[kChoiceThreads]) {
  __shared__ int count;
  __syncthreads();  // the call before has read it
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  row.for_each_token(threshold, [&](int token, float logit) {
    if (const int place = atomicAdd(&count, 1); place < kChoiceThreads) list[place] = sort_key(logit, token);
  });
  __syncthreads();
  return count;
}

// Thread i gets the i-th best token, or 0 past the top k.
template <class Row>
DEVICE SortKey sorted_top_k(const Row& row, SortKey threshold) {
  __shared__ SortKey list[kChoiceThreads], sorted[kChoiceThreads];
  const int k = row.options.top_k, most = lesser(k + kSpareCandidates, kChoiceThreads), thread = threadIdx.x;
  // Where most spans are candidates, far too many of their tokens are.
  int count = 2 * k > row.summaries.spans && row.logits.vocab > most ? row.logits.vocab : 0;
  do {
    if (count) threshold = row.threshold_by_tokens(threshold, k, most);
    count = list_candidates(row, threshold, list);
  } while (count > most);
  if (thread < count) {
    const SortKey mine = list[thread];
    int place = 0;
    for (int i = 0; i < count; ++i) place += list[i] > mine;
    sorted[place] = mine;
  }
  __syncthreads();
  return thread < lesser(count, k) ? sorted[thread] : 0;
}

// With a small top k, each thread filters and scores one token.
template <class Row>
DEVICE SortKey draw_from_list(const Row& row, SortKey threshold) {
  const SortKey key = sorted_top_k(row, threshold);
  const float logit = logit_of(key), mass = key ? row.mass(logit) : 0, top_p = row.options.top_p;
  // top-p:  the mass of the tokens before this one < top_p * the mass of all k
  const auto [through, total] = block_scan(mass);
  const bool in_top_p = threadIdx.x == 0 || top_p >= 1 || through - mass < top_p * total;
  Argmax argmax;
  if (in_top_p && key >= row.threshold_by_min_p()) {
    const Chunk words = row.options.random_words(token_of(key));
    uint32_t word = words.words[0];
    UNROLL
    for (int i = 1; i < kLaneTokens; ++i)
      if (token_of(key) % kLaneTokens == i) word = words.words[i];
    argmax.add(row.exponent(logit) + gumbel(word), key);
  }
  return argmax.winner(argmax.best_by_score());
}

// argmax (exponent + noise) over the tokens that reach the threshold. It reads the spans with the best score
// bounds, and then any other whose bound could still beat the best score.
template <class Row>
DEVICE SortKey gumbel_max(const Row& row, SortKey threshold) {
  const auto bound_of = [&](int span) {
    const float bound =
        row.exponent(finite_maximum(row.summaries.maxima()[span])) + row.summaries.score_bounds()[span];
    return row.key_bound(span) >= threshold ? to_ordered(bound) : 0;
  };
  OrderedBits own_bound = 0;
  row.for_each_span([&](int span) { own_bound = greater(own_bound, bound_of(span)); });
  Argmax argmax;
  const auto score_tokens = [&](int first, const LaneLogits& x) {
    const Chunk words = row.options.random_words(first);
    UNROLL
    for (int i = 0; i < kLaneTokens; ++i)
      if (reaches(x[i], first + i, threshold))
        argmax.add(row.exponent(x[i]) + gumbel(words.words[i]), sort_key(x[i], first + i));
  };
  const float best_bound = from_ordered(block_max(own_bound));
  OrderedBits low = to_ordered(best_bound - kFirstMargin), high = ~OrderedBits{0};
  for (OrderedBits next_low = to_ordered(best_bound - kSecondMargin);; next_low = 0) {
    row.template read_spans<1>([&](int span) { return low <= bound_of(span) && bound_of(span) < high; },
                               score_tokens);
    const SortKey best = argmax.best_by_score();
    const OrderedBits best_score = best >> 32;
    if (best_score >= low) return argmax.winner(best);
    high = low;
    low = greater(best_score, next_low);
  }
}

// Top-p without finding its boundary: a draw that lies outside rules out itself and all behind it.
template <class Row>
DEVICE SortKey draw_by_rejection(const Row& row, SortKey threshold, float total_mass) {
  const int k = row.options.top_k;
  const float top_p = row.options.top_p;
  if (k) threshold = row.threshold_by_tokens(threshold, k, k);
  const float allowed = top_p * (k && top_p < 1 ? row.mass_from(threshold) : total_mass);
  for (threshold = greater(threshold, row.threshold_by_min_p());;) {
    const SortKey drawn = gumbel_max(row, threshold);
    if (top_p >= 1) return drawn;
    threshold = drawn + 1;
    if (!row.has_mass(threshold, allowed)) return drawn;
  }
}

struct Choice {
  int token;
  float log_prob;  // if the options want it
};

// kOnlyLists promises that the options use a list, which needs half the registers. Only the first thread's
// `given` counts.
template <bool kOnlyLists = false>
DEVICE Choice choose(const Logits& logits, int index, const Summaries& summaries, const Options& given,
                     bool is_paired = false) {
  __shared__ Options options;             // in registers they would spill
  if (threadIdx.x == 0) options = given;  // read only after the next barrier
  Row<kOnlyLists ? 2 : kWarpSpans> row{logits, index, summaries.of(index), options, is_paired};
  if (!kOnlyLists) row.prefetch_summaries();
  row.maximum = row.find_maximum();
  if (!(row.maximum > -INFINITY) || options.is_bad) return {kNoToken, NAN};
  const float total_mass = options.needs_masses() ? row.mass_of_spans(0) : 1;
  const SortKey threshold = options.top_k ? row.threshold_by_maxima(options.top_k) : kLowestFinite;
  const SortKey drawn = kOnlyLists || options.uses_list() ? draw_from_list(row, threshold)
                                                          : draw_by_rejection(row, threshold, total_mass);
  // log p = (exponent - log2 total_mass) ln 2
  return {int(token_of(drawn)), (row.exponent(logit_of(drawn)) - ptx::log2(total_mass)) * kLn2};
}

}  // namespace attngen::sample
