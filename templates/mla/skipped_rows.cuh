// The rows of ragged queries that the main loops pass over: those of no request, and those of a request whose
// offsets are bad or that is longer than its bound.
#pragma once

#include "device/chunk.h"
#include "device/ragged_search.cuh"
#include "mla/epilogue.cuh"

namespace attngen::mla {

// With NaN, or as for a query that sees no key.
template <class Config>
DEVICE void fill_token(const Problem& problem, int token, bool is_bad) {
  const RowTotal total = is_bad ? RowTotal{NAN, NAN} : RowTotal{ATTNGEN_MINUS_INFINITY, 0};
  NO_UNROLL
  for (int head = ptx::lane(); head < problem.heads.value; head += 32)
    normalize<Config>(problem, {0, token, head, 0}, total, is_bad || problem.clears_softmax);
  if (!is_bad && !problem.clears_out) return;
  const uint32_t pair = is_bad ? ptx::pack<Config::kDtype>(NAN, NAN) : 0;
  NO_UNROLL
  for (int head = 0; head < problem.heads.value; ++head) {
    NO_UNROLL
    for (int chunk = ptx::lane(); chunk < Config::kLatentDim / 8; chunk += 32)
      reinterpret_cast<uint4*>(problem.out.at(0, token, head))[chunk] = {pair, pair, pair, pair};
  }
}

// The first `warps` warps of every block call this, and share the tokens.
template <class Config>
DEVICE void fill_skipped_rows(const Params& params, int warps) {
  const Problem& problem = params.problem;
  const int32_t* offsets = problem.cu_seqlens_q;
  const int total = problem.ragged_tokens, batch = problem.requests;
  // A loop that the compiler takes to diverge would cost the code after it its uniform registers.
  const uint32_t warp = ptx::uniform(threadIdx.x / 32);
  NO_UNROLL
  for (uint32_t token = blockIdx.x * warps + warp; token < uint32_t(total); token += gridDim.x * warps) {
    int request = 0;
    RaggedRows rows{};
    if (batch > 0) {
      report_bad_offsets(offsets, batch, total, token, params.alarm, Demand::cu_seqlens_q);
      request = owner_of(offsets, batch, total, token);
      rows = RaggedRows::of(offsets, request, batch, total);
    }
    const bool is_owned = holds(rows, token);
    if (is_owned && problem.attends(rows)) continue;
    if (is_owned && !rows.is_bad && int(token) == rows.first && ptx::lane() == 0)
      params.alarm.raise(Demand::mla_max_seqlen_q, request, problem.tokens.value);
    fill_token<Config>(problem, token, is_owned);
  }
  __syncwarp();
}

}  // namespace attngen::mla
