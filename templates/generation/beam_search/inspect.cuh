// Looks for bad values in a row's request. A block does it beside those that propose, so nothing waits.
#pragma once

#include "generation/beam_search/problem.h"
#include "generation/decoder/inspect.h"

namespace attngen::beam_search {

using sample::Finding, sample::kNoToken;

// What the flags of a request's beams say. The whole block makes it.
struct Status {
  bool is_running, is_bad;

  DEVICE Status(const Table<uint8_t>& finished, int slot, int width) {
    const int flags = threadIdx.x >= width ? kDone : finished ? finished(slot, threadIdx.x) : 0;
    is_bad = __syncthreads_or(flags & kBadValue);
    is_running = __syncthreads_or(!flags) && !__syncthreads_or(flags & (kSkip | kBadValue));
  }
};

// By the whole block, after the barriers of any Status.
DEVICE void mark_bad(const Table<uint8_t>& finished, int slot, int width) {
  if (finished && threadIdx.x < width) finished(slot, threadIdx.x) |= kBadValue | kDone;
}

DEVICE void inspect_scoring(const State& state, int slot, Finding& finding) {
  finding.require_within(Demand::hypothesis_counts, state.hypothesis_counts.at_or(slot, 0), 0, state.width);
  finding.require_within(Demand::length_penalty, state.length_penalty.at_or(slot, 0), -FLT_MAX);
}

DEVICE void inspect_beam(const State& state, int slot, int beam, Finding& finding) {
  const int length = state.beams.lengths(slot, beam);
  finding.require_within(Demand::sequence_lengths, length, 0, state.max_length);
  finding.require_within(Demand::prompt_lengths, state.prompt_lengths(slot), 0, length);
  finding.require_within(Demand::cum_log_probs, state.beams.cum_log_probs(slot, beam), -INFINITY);
}

DEVICE Finding inspect_request(const Step& step, int slot) {
  const int own = threadIdx.x;
  Finding finding;
  if (own < step.state.width) inspect_beam(step.state, slot, own, finding);
  if (own < step.end_token_count)
    finding.require_within(Demand::end_tokens, step.end_tokens(slot, own), -1, step.vocab - 1);
  decoder::inspect_words(step.stop_words, slot, step.vocab, Demand::stop_word_ends, Demand::stop_word_tokens,
                         decoder::Stripe{own, kThreads}.shifted(4), finding);
  if (own < kThreads - 1) return finding;
  inspect_scoring(step.state, slot, finding);
  finding.require_within(Demand::max_lengths, step.max_lengths.at_or(slot, 0), 0);
  finding.require_within(Demand::diversity_rate, step.diversity_rate.at_or(slot, 0), -FLT_MAX);
  return finding;
}

DEVICE Verdict verdict_on(const Step& step, int row) {
  const auto slot_at = [&](int i) { return step.slots(i); };
  const bool is_bad_row =
      __syncthreads_or(step.slots && decoder::inspect_slot(slot_at, row, step.rows, step.state.slots,
                                                           {int(threadIdx.x), kThreads})
                                         .report(step.alarm, row));
  const Verdict of_row = is_bad_row ? Verdict::bad_row : Verdict::good;
  const int slot = step.slot_of(row);
  if (slot < 0) return of_row;
  const Finding finding = inspect_request(step, slot);
  const Status status(step.finished, slot, step.state.width);
  if (status.is_bad) return Verdict::bad_request;
  if (!status.is_running || step.state.is_done(slot)) return of_row;
  return __syncthreads_or(finding.report(step.alarm, slot)) || is_bad_row ? Verdict::bad_request
                                                                          : Verdict::good;
}

DEVICE void inspect(const Step& step, int row) {
  const Verdict verdict = verdict_on(step, row);
  if (threadIdx.x == 0) step.decisions[row].verdict = verdict;
}

}  // namespace attngen::beam_search
