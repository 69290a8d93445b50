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

DEVICE void report_first_bad_page(const Params& params, int index, int request, int keys) {
  const Pool& pool = params.problem.pools[index];
  if (!params.problem.is_paged(index) || keys <= 0 || keys > pool.room ||
      params.problem.leaves_its_table(index, request))
    return;
  const int32_t* pages = params.problem.entries(index, request);
  const int first_key = params.problem.first_key(index, request);
  const int last = pool.page_size.quotient(first_key + keys - 1);
  NO_UNROLL
  for (int first = pool.page_size.quotient(first_key); first <= last; first += 32) {
    const int page = pages[lesser(first + ptx::lane(), last)];
    const unsigned bad_lanes = __ballot_sync(ptx::kAllLanes, !pool.has_page(page));
    if (!bad_lanes) continue;
    if (ptx::lane() == __ffs(bad_lanes) - 1) params.alarm.raise(Demand::page_table, request, page);
    return;
  }
}

DEVICE void report_bad_count(const Params& params, int index, int request, int count) {
  const Problem& problem = params.problem;
  const Pool& pool = problem.pools[index];
  if (!pool.has_ranges()) {
    const Demand demand = !problem.sparse ? Demand::kv_lens
                          : index         ? Demand::mla_extra_counts
                                          : Demand::mla_counts;
    if (count > pool.room) params.alarm.raise(demand, request, count);
    return;
  }
  const KeyRange range = problem.range_in(pool, request);
  if (count > pool.room) params.alarm.raise(Demand::mla_longest, request, count);
  if (!problem.leaves_its_table(index, request)) return;
  const bool has_row = uint32_t(range.sequence) < uint32_t(pool.range_sequences);
  params.alarm.raise(has_row ? Demand::mla_bounds : Demand::mla_sequences, request,
                     has_row ? range.start + range.count : range.sequence);
}

// The whole warp calls this.
DEVICE void report_bad_request(const Params& params, int request, float cache_scale) {
  const Problem& problem = params.problem;
  const KeyCounts asked = problem.asked_counts(request);
  if (ptx::lane() == 0) {
    if (!is_positive_and_finite(cache_scale))
      params.alarm.raise_real(Demand::mla_cache_scale, kEveryRequest, cache_scale);
    report_bad_count(params, 0, request, asked.first);
    report_bad_count(params, 1, request, asked.extra);
    if (problem.lacks_angles(request, asked))
      params.alarm.raise(Demand::positions, request, problem.position_of(request));
  }
  __syncwarp();
  report_first_bad_page(params, 0, request, asked.first);
  if (kHasV4Options) report_first_bad_page(params, 1, request, asked.extra);
  __syncwarp();
}

}  // namespace attngen::mla
