// The final gather. Each block ranks a request's sequences for itself, and copies the one of its own rank.
#pragma once

#include "generation/beam_search/block.cuh"
#include "generation/beam_search/inspect.cuh"

namespace attngen::beam_search {

// Entries are the hypotheses, and from `width` on the beams.
DEVICE SortKey key_of_entry(const State& state, int slot, int entry) {
  if (entry < state.width)
    return entry < state.hypothesis_count(slot) ? key_of(state.hypothesis_scores(slot, entry), entry)
                                                : kNoKey;
  const int beam = entry - state.width;
  if (state.is_done(slot)) return kNoKey;
  const float divisor = state.length_divisor(slot, state.length(state.beams, slot, beam));
  return key_of(state.beams.cum_log_probs(slot, beam) / divisor, entry);
}

DEVICE Finding inspect_entries(const State& state, int slot) {
  const int own = threadIdx.x, count = state.hypothesis_count(slot);
  Finding finding;
  if (own >= state.width || (state.is_done(slot) && state.hypothesis_counts(slot) == 0)) return finding;
  inspect_scoring(state, slot, finding);
  if (finding) return finding;  // the count may take in entries that were never written
  if (!state.is_done(slot)) inspect_beam(state, slot, own, finding);
  if (own >= count) return finding;
  const int length = state.hypotheses.lengths(slot, own);
  finding.require_within(Demand::hypothesis_lengths, length, 0, state.max_length);
  finding.require_within(Demand::prompt_lengths, state.prompt_lengths(slot), 0, length);
  return finding;
}

DEVICE void give_bad_result(const Gather& gather, int slot, int rank) {
  if (threadIdx.x == 0) {
    gather.out.lengths(slot, rank) = 0;
    gather.out.cum_log_probs(slot, rank) = gather.scores(slot, rank) = NAN;
  }
  for (int i = threadIdx.x; i < gather.state.max_length; i += kThreads) {
    gather.out.tokens(slot, rank, i) = kNoToken;
    if (gather.out.log_probs) gather.out.log_probs(slot, rank, i) = NAN;
  }
}

DEVICE void gather(const Gather& gather) {
  __shared__ TopK top_k;
  __shared__ SortKey sorted[kMaxBeams];
  const State& state = gather.state;
  const int slot = blockIdx.x / state.width, rank = blockIdx.x % state.width;
  const SortKey own = threadIdx.x < 2 * state.width ? key_of_entry(state, slot, threadIdx.x) : kNoKey;
  const Finding finding = inspect_entries(state, slot);
  const bool is_marked =
      gather.finished && threadIdx.x < state.width && gather.finished(slot, threadIdx.x) & kBadValue;
  if (__syncthreads_or(is_marked) || __syncthreads_or(finding.report(gather.alarm, slot)))
    return give_bad_result(gather, slot, rank);
  top_k.find(state.width, sorted, own, [&](SortKey, auto visit) { visit(own); });

  const SortKey key = sorted[rank];
  const bool exists = key != kNoKey;
  const Sequences& source = exists && index_of(key) < state.width ? state.hypotheses : state.beams;
  const int index = exists ? index_of(key) % state.width : 0;
  const int length = exists ? state.length(source, slot, index) : 0;
  const int prompt = state.prompt_length(slot), pad_token = state.pad_tokens(slot);
  if (threadIdx.x == 0) {
    gather.out.lengths(slot, rank) = length;
    gather.out.cum_log_probs(slot, rank) = exists ? source.cum_log_probs(slot, index) : -INFINITY;
    gather.scores(slot, rank) = exists ? value_of(key) : -INFINITY;
  }
  for (int i = threadIdx.x; i < state.max_length; i += kThreads) {
    gather.out.tokens(slot, rank, i) = i < length ? source.tokens(slot, index, i) : pad_token;
    if (gather.out.log_probs)
      gather.out.log_probs(slot, rank, i) =
          i < length - prompt ? source.log_probs(slot, index, prompt + i) : 0;
  }
}

}  // namespace attngen::beam_search
