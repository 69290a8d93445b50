// Finds the lengths of a prefill's cached prefixes. One warp takes the sequences, 32 at a time.
#pragma once

#include "device/ptx/warp.cuh"
#include "device/ragged.h"
#include "mla/cache/problem.h"

namespace attngen::mla_cache {

// Bytes of all ones are NaN in every format of keys.
DEVICE void fill_key_with_nan(const PrefixProblem& problem, int sequence, int token) {
  NO_UNROLL
  for (int head = 0; head < problem.heads; ++head)
    memset(problem.keys.at(sequence, token, head), 0xff, problem.key_bytes);
}

// Bad offsets are left for attention to report.
DEVICE RaggedRows new_tokens(const PrefixProblem& problem, int sequence) {
  if (!problem.cu_seqlens_q) return {0, problem.tokens};
  const RaggedRows rows = RaggedRows::of(problem.cu_seqlens_q, sequence, problem.batch, problem.tokens);
  return rows.is_bad ? RaggedRows{} : rows;
}

DEVICE void measure_prefixes(const PrefixProblem& problem) {
  int64_t earlier = 0;
  NO_UNROLL
  for (int64_t first = 0; first < problem.batch; first += kWarpLanes) {
    const bool exists = first + ptx::lane() < problem.batch;
    const int sequence = exists ? int(first) + ptx::lane() : 0;
    const int kv_len = problem.kv_lens[sequence];
    const RaggedRows rows = new_tokens(problem, sequence);
    const int length = exists && rows.count > 0 && kv_len > 0 ? kv_len - rows.count : 0;
    const bool fits = 0 <= length && length <= problem.capacity;
    const int64_t end = earlier + ptx::inclusive_sum<int64_t>(fits ? length : 0);
    earlier = __shfl_sync(ptx::kAllLanes, end, kWarpLanes - 1);

    const bool is_covered = length == 0 || end <= problem.covered;
    if (exists) problem.prefix_lens[sequence] = fits && is_covered ? length : 0;
    if (fits && is_covered) continue;
    const Demand demand = fits         ? Demand::mla_max_prefix_tokens
                          : length < 0 ? Demand::mla_new_tokens
                                       : Demand::kv_lens;
    problem.alarm.raise(demand, sequence, fits ? problem.bound : kv_len);
    fill_key_with_nan(problem, sequence, rows.first);
  }
}

}  // namespace attngen::mla_cache
