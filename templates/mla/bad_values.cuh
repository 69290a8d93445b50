// The main loops only note that a request is bad. The epilogue then finds out why, and reports it.
#pragma once

#include "device/ptx/warp.cuh"
#include "mla/params.h"
#include "mla/scores.cuh"

namespace attngen::mla {

// What is known before any page is looked up.
template <class Config>
DEVICE bool starts_bad(const Problem& problem, KeyCounts keys) {
  return keys.is_bad || !is_positive_and_finite(cache_scale<Config>(problem));
}

// Whether one of the first `required` of 32 keys is absent, which means that its page is bad.
DEVICE bool lacks_keys(uint32_t present, int required) { return keys_before(required) & ~present; }

DEVICE void report_first_bad_page(const Params& params, int request, int keys) {
  const Pool& pool = params.problem.pools[0];
  const int32_t* pages = params.problem.entries(0, request);
  const int last = pool.page_size.quotient(keys - 1);
  NO_UNROLL
  for (int first = 0; first <= last; first += 32) {
    const int page = pages[lesser(first + ptx::lane(), last)];
    const unsigned bad_lanes = __ballot_sync(ptx::kAllLanes, !pool.has_page(page));
    if (!bad_lanes) continue;
    if (ptx::lane() == __ffs(bad_lanes) - 1) params.alarm.raise(Demand::page_table, request, page);
    return;
  }
}

// The whole warp calls this.
DEVICE void report_bad_request(const Params& params, int request, float cache_scale) {
  const Problem& problem = params.problem;
  const KeyCounts asked = problem.asked_counts(request);
  if (ptx::lane() == 0) {
    if (!is_positive_and_finite(cache_scale))
      params.alarm.raise_real(Demand::mla_cache_scale, kEveryRequest, cache_scale);
    if (asked.first > problem.pools[0].room)
      params.alarm.raise(problem.sparse ? Demand::mla_counts : Demand::kv_lens, request, asked.first);
    if (asked.extra > problem.pools[1].room)
      params.alarm.raise(Demand::mla_extra_counts, request, asked.extra);
  }
  __syncwarp();
  if (!problem.sparse && 0 < asked.first && asked.first <= problem.pools[0].room)
    report_first_bad_page(params, request, asked.first);
  __syncwarp();
}

}  // namespace attngen::mla
