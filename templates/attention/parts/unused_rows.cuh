// What a ragged call owes for the rows and requests that no tile covers.
#pragma once

#include "attention/parts/output.cuh"

namespace attngen::attention {

template <class Config>
DEVICE void clear_token(const Problem& problem, int token) {
  if (Config::kReturnSoftmax != Option::off && problem.unused_rows.clears_softmax) {
    NO_UNROLL
    for (int head = ptx::lane(); head < problem.heads; head += 32) {
      const float sink = Config::kSinks != Option::off ? problem.sinks.at_or(0, head, ATTNGEN_MINUS_INFINITY)
                                                       : ATTNGEN_MINUS_INFINITY;
      if (problem.lse.data) *reinterpret_cast<float*>(problem.lse.at(0, token, head)) = sink;
      if (problem.stats.data)
        *reinterpret_cast<float2*>(problem.stats.at(0, token, head)) = {
            sink, sink != ATTNGEN_MINUS_INFINITY ? 1.f : 0.f};
    }
  }
  const int words = problem.unused_rows.out_words.value;
  NO_UNROLL
  for (int i = ptx::lane(); i < problem.heads * words; i += 32) {
    const int head = problem.unused_rows.out_words.quotient(i);
    reinterpret_cast<uint64_t*>(problem.out.at(0, token, head))[i - head * words] = 0;
  }
}

// One whole warp of every block calls this. It reports bad offsets, of which tiles miss some, and gives the
// rows outside all requests the result of a row with no key.
template <class Config>
DEVICE void sweep_unused_rows(const Problem& problem) {
  if (!problem.unused_rows.is_swept) return;
  const bool is_full =
      problem.cu_seqlens_q[0] == 0 && problem.cu_seqlens_q[problem.batch] == problem.q_tokens;
  int first = is_full ? 0 : problem.q_tokens, end = is_full ? problem.q_tokens : 0;
  // To find where the rows in use lie, each block must look at all requests. Else they share them out.
  NO_UNROLL
  for (int request = (is_full ? 32 * blockIdx.x : 0) + ptx::lane(); request < problem.batch;
       request += is_full ? 32 * gridDim.x : 32) {
    const RaggedRows rows = RaggedRows::of(problem.cu_seqlens_q, request, problem.batch, problem.q_tokens);
    if (rows.count > 0) first = lesser(first, rows.first), end = greater(end, rows.first + rows.count);
    if (rows.is_bad) problem.alarm.raise(Demand::cu_seqlens_q, request, rows.bad_offset);
  }
  if (is_full) return;
  first = __reduce_min_sync(ptx::kAllLanes, first);
  const int used = greater(__reduce_max_sync(ptx::kAllLanes, end) - first, 0);
  NO_UNROLL
  for (int i = blockIdx.x; i < problem.q_tokens - used; i += gridDim.x)
    clear_token<Config>(problem, i < first ? i : i + used);
}

}  // namespace attngen::attention
