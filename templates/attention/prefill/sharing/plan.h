// Short sequences would leave a tile mostly empty, so they share one: each warp attends a band of its own
// sequence's rows. No warp multiplies by another request's values, where a zero weight would not cancel a
// NaN.
#pragma once

#include "attention/problem.h"

namespace attngen::prefill::sharing {

constexpr int kWarps = 4, kBlocksPerSm = 3;
constexpr int kSharedBytes = 52 << 10;
constexpr int kMostBands = 3;  // of a sequence, as each reads its keys anew

// A warp's rows, and the keys of its step.
HOST_DEVICE constexpr int band_rows(int channels) { return channels <= 64 ? 32 : 16; }

struct Plan {
  int most_tokens = 0;  // longer requests are left to the usual kernel; 0 if no tile is shared
  bool takes_every_request;
  int sequences;  // of a tile
  int tiles;
  Divisor group, kv_heads;
};

struct Params {
  attention::Problem problem;
  Plan plan;
};

// It pays where the usual tiles would take several waves, and the mean sequence is short.
inline Plan plan_for(const attention::Problem& problem, int channels, int multiprocessors) {
  constexpr int kFewestWaves = 2;
  const int64_t pairs = int64_t{problem.batch} * problem.kv_heads;
  if (pairs < kFewestWaves * multiprocessors || pairs > attention::kUnbounded || problem.batch_invariant)
    return {};

  const int group = problem.heads / problem.kv_heads, rows = band_rows(channels);
  const int most_rows = kMostBands * rows, most_tokens = most_rows / group;
  const int mean_tokens = ceil_div(problem.q_tokens, problem.cu_seqlens_q ? problem.batch : 1);
  const int mean_keys = ceil_div(problem.kv_tokens, problem.cu_seqlens_k ? problem.batch : 1);
  const bool takes_every_request = (problem.cu_seqlens_q ? problem.max_seqlen_q : mean_tokens) <= most_tokens;
  if (mean_tokens > (takes_every_request ? most_tokens : 2 * most_tokens / 3) || mean_keys > most_rows)
    return {};
  const int sequences = kWarps / ceil_div(mean_tokens * group, rows);
  return {takes_every_request ? problem.q_tokens : most_tokens,
          takes_every_request,
          sequences,
          ceil_div(problem.batch, sequences) * problem.kv_heads,
          Divisor::of(group),
          Divisor::of(problem.kv_heads)};
}

}  // namespace attngen::prefill::sharing
