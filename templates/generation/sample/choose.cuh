// The second launch: one block filters a row, and draws its token.
#pragma once

#include "generation/sample/finding.h"
#include "generation/sample/row.cuh"

namespace attngen::sample {

constexpr int kSpareCandidates = 256;  // sorting this many more is quicker than narrowing them down
// Of scores below the best bound. A window of w holds about 2^w spans, and a warp reads its own one by one.
constexpr float kFirstWindow = 1, kSecondWindow = 5;

// The best of the tokens that a thread has entered.
struct Contest {
  Rank ticket = 0;  // ranks by score
  Rank rank = 0;

  DEVICE void enter(float score, Rank entrant) {
    if (const Rank other = rank_of(level_of(score), token_of(entrant)); other > ticket)
      ticket = other, rank = entrant;
  }
  DEVICE Rank best_ticket() const { return block_max(ticket); }
  DEVICE Rank holder_of(Rank best) const { return block_max(ticket == best ? rank : 0); }
};

// Fills the list in any order, and returns how many tokens reach the floor, even if they do not fit.
template <class Row>
DEVICE int gather(const Row& row, Rank floor, Rank (&list)[kChoiceThreads]) {
  __shared__ int count;
  __syncthreads();  // the call before has read it
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  row.for_each_token(floor, [&](int token, float logit) {
    if (const int place = atomicAdd(&count, 1); place < kChoiceThreads)
      list[place] = rank_of(level_of(logit), token);
  });
  __syncthreads();
  return count;
}

// Thread i gets the i-th best token, or 0 past the top k.
template <class Row>
DEVICE Rank sorted_top_k(const Row& row, Rank floor) {
  __shared__ Rank list[kChoiceThreads], sorted[kChoiceThreads];
  const int k = row.options.top_k, most = lesser(k + kSpareCandidates, kChoiceThreads), thread = threadIdx.x;
  // Where most spans are candidates, far too many of their tokens are.
  int count = 2 * k > row.summaries.spans && row.logits.vocab > most ? row.logits.vocab : 0;
  do {
    if (count) floor = row.floor_by_tokens(floor, k, most);
    count = gather(row, floor, list);
  } while (count > most);
  if (thread < count) {
    const Rank mine = list[thread];
    int place = 0;
    for (int i = 0; i < count; ++i) place += list[i] > mine;
    sorted[place] = mine;
  }
  __syncthreads();
  return thread < lesser(count, k) ? sorted[thread] : 0;
}

template <class Row>
DEVICE Rank draw_from_list(const Row& row, Rank floor) {
  const Rank rank = sorted_top_k(row, floor);
  const float logit = logit_of(rank), mass = rank ? row.mass(logit) : 0, top_p = row.options.top_p;
  const auto [through, total] = block_scan(mass);
  const bool in_top_p = threadIdx.x == 0 || top_p >= 1 || through - mass < top_p * total;
  Contest contest;
  if (in_top_p && rank >= row.floor_by_min_p()) {
    const Chunk words = row.options.random_words(token_of(rank));
    uint32_t word = words.words[0];
    UNROLL
    for (int i = 1; i < kLaneTokens; ++i)
      if (token_of(rank) % kLaneTokens == i) word = words.words[i];
    contest.enter(row.exponent(logit) + gumbel(word), rank);
  }
  return contest.holder_of(contest.best_ticket());
}

// Reads the most promising spans, and then any other whose bound could still beat the best score.
template <class Row>
DEVICE Rank draw_from(const Row& row, Rank floor) {
  const auto promise = [&](int span) {
    const float bound =
        row.exponent(finite_peak(row.summaries.peaks()[span])) + row.summaries.score_bounds()[span];
    return row.ceiling(span) >= floor ? level_of(bound) : 0;
  };
  Level best = 0;
  row.for_each_span([&](int span) { best = greater(best, promise(span)); });
  Contest contest;
  const float top = value_of(block_max(best));
  Level low = level_of(top - kFirstWindow), high = ~Level{0}, next_low = level_of(top - kSecondWindow);
  for (;; next_low = 0) {
    row.template read_spans<1>([&](int span) { return low <= promise(span) && promise(span) < high; },
                               [&](int first, const LaneLogits& x) {
                                 const Chunk words = row.options.random_words(first);
                                 UNROLL
                                 for (int i = 0; i < kLaneTokens; ++i)
                                   if (reaches(x[i], first + i, floor))
                                     contest.enter(row.exponent(x[i]) + gumbel(words.words[i]),
                                                   rank_of(level_of(x[i]), first + i));
                               });
    const Rank ticket = contest.best_ticket();
    const Level reached = ticket >> 32;
    if (reached >= low) return contest.holder_of(ticket);
    high = low;
    low = greater(reached, next_low);
  }
}

// Top-p without finding its boundary: a draw that lies outside rules out itself and all behind it.
template <class Row>
DEVICE Rank draw_by_rejection(const Row& row, Rank floor, float total_mass) {
  const int k = row.options.top_k;
  const float top_p = row.options.top_p;
  if (k) floor = row.floor_by_tokens(floor, k, k);
  const float allowed = top_p * (k && top_p < 1 ? row.mass_from(floor) : total_mass);
  for (floor = greater(floor, row.floor_by_min_p());;) {
    const Rank drawn = draw_from(row, floor);
    if (top_p >= 1) return drawn;
    floor = drawn + 1;
    if (!row.holds_mass(floor, allowed)) return drawn;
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
  row.peak = value_of(row.greatest_level());
  if (!(row.peak > -INFINITY) || options.is_bad) return {kNoToken, NAN};
  const float total_mass = options.needs_masses() ? row.mass_of_spans(0) : 1;
  const Rank floor = options.top_k ? row.floor_by_peaks(options.top_k) : kLowestFinite;
  const Rank drawn = kOnlyLists || options.uses_list() ? draw_from_list(row, floor)
                                                       : draw_by_rejection(row, floor, total_mass);
  return {int(token_of(drawn)), (row.exponent(logit_of(drawn)) - ptx::log2(total_mass)) * kLn2};
}

}  // namespace attngen::sample
