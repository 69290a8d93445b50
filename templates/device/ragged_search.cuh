// Finds the request that a row of a ragged tensor belongs to, from offsets that may hold anything. The whole
// warp calls each function, and gets one answer.
#pragma once

#include "device/alarm.h"
#include "device/chunk.h"
#include "device/ptx/warp.cuh"
#include "device/ragged.h"

namespace attngen {

DEVICE bool holds(const RaggedRows& rows, int row) {
  return rows.first <= row && row - rows.first < rows.count;
}

DEVICE bool surely_holds(const RaggedRows& rows, int row) { return !rows.is_bad && holds(rows, row); }

// If the offsets ascend, the last request that starts at or before `row`, or else the first. Each round
// narrows the search 32-fold, because a short call's time is mostly that of its dependent loads.
DEVICE int likely_owner(const int32_t* offsets, int batch, int row) {
  const int lane = ptx::lane();
  int first = 0;
  for (int count = batch; count > 1;) {
    const int step = ceil_div(count, kWarpLanes);
    const bool has_started = lane * step < count && offsets[first + lane * step] <= row;
    const int passed = greater(__popc(__ballot_sync(ptx::kAllLanes, has_started)) - 1, 0) * step;
    first += passed;
    count = lesser(step, count - passed);
  }
  return first;
}

// Whatever their order: the first good request that holds the row, else the first bad one, else request 0.
DEVICE int owner_by_scan(const int32_t* offsets, int batch, int total, int row) {
  constexpr uint32_t kBad = 1u << 31, kNone = ~0u;
  uint32_t best = kNone;
  for (uint32_t request = ptx::lane(); request < uint32_t(batch); request += kWarpLanes) {
    const RaggedRows rows = RaggedRows::of(offsets, int(request), batch, total);
    if (holds(rows, row)) best = lesser(best, rows.is_bad ? request | kBad : request);
  }
  best = __reduce_min_sync(ptx::kAllLanes, best);
  return best == kNone ? 0 : int(best & ~kBad);
}

// As owner_by_scan, but quick if the offsets ascend.
DEVICE int owner_of(const int32_t* offsets, int batch, int total, int row) {
  const int likely = likely_owner(offsets, batch, row);
  return surely_holds(RaggedRows::of(offsets, likely, batch, total), row)
             ? likely
             : owner_by_scan(offsets, batch, total, row);
}

// A bad request may hold no row, so the warps of the `total` rows share all requests between them.
DEVICE void report_bad_offsets(const int32_t* offsets, int batch, int total, int row, const Alarm& alarm,
                               Demand demand) {
  NO_UNROLL
  for (int64_t request = int64_t{row} * kWarpLanes + ptx::lane(); request < batch;
       request += int64_t{total} * kWarpLanes) {
    const RaggedRows rows = RaggedRows::of(offsets, int(request), batch, total);
    if (rows.is_bad) alarm.raise(demand, int(request), rows.bad_offset);
  }
}

}  // namespace attngen
