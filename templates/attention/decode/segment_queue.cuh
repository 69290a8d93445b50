#pragma once

#include "attention/decode/schedule.h"
#include "device/ptx/warp.cuh"

namespace attngen::decode {

// Hands a block its segments. It lives in shared memory. Every block measures the whole batch for itself,
// which is quicker than a kernel that does it once.
template <class Config>
class SegmentQueue {
 public:
  // The whole block calls this; the queue and the first segment are ready after its next barrier.
  DEVICE void start(const Problem& problem, const Schedule& schedule, Segment& segment) {
    const int teams = schedule.working_teams();
    if (threadIdx.x == 0) segment.parts = 0;
    if (schedule.team.quotient(blockIdx.x) >= teams) return;
    const int share = ceil_div(problem.batch, 32 * kWarps);
    const int first = threadIdx.x * share, end = lesser(first + share, problem.batch);
    int64_t mine = 0;
    Request request{};  // this thread's first
    NO_UNROLL
    for (int index = end - 1; index >= first; --index) {
      request = request_at<Config>(problem, schedule, index);
      mine += request.cost();
    }

    int64_t before = ptx::inclusive_sum(mine) - mine, total = 0;
    if (ptx::lane() == 31) warp_costs_[threadIdx.x / 32] = before + mine;
    if (threadIdx.x == 0) first_tile_cost_ = request.tile_cost();
    __syncthreads();
    UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp < threadIdx.x / 32) before += warp_costs_[warp];
      total += warp_costs_[warp];
    }

    const int quota = quota_of(total, teams, first_tile_cost_);
    int64_t offset = int64_t(schedule.team.quotient(blockIdx.x)) * quota - before;
    if (offset < 0 || offset >= mine) return;
    NO_UNROLL
    for (int index = first; __builtin_expect(offset >= request.cost(), false);) {
      offset -= request.cost();
      request = request_at<Config>(problem, schedule, ++index);
    }
    request_ = request;
    tile_ = int(offset / request.tile_cost());
    offset_ = int(offset - int64_t(tile_) * request.tile_cost());
    quota_ = quota;
    if (reaches_keys()) pop(problem, schedule, segment);
  }

  // One whole warp calls this.
  DEVICE void take(const Problem& problem, const Schedule& schedule, Segment& segment) {
    const bool more = reaches_keys() && (tile_ < request_.tiles || advance(problem, schedule));
    __syncwarp();
    if (ptx::lane() == 0) {
      segment.parts = 0;
      if (more) pop(problem, schedule, segment);
    }
    __syncwarp();
  }

 private:
  static constexpr int kWarps = Config::kThreads / 32;

  // Of the next tile, if there is one.
  DEVICE bool reaches_keys() const { return offset_ + quota_ > kTileOverhead; }

  DEVICE void pop(const Problem& problem, const Schedule& schedule, Segment& segment) {
    segment = balanced_segment<Config>(problem, schedule, request_, blockIdx.x, tile_++, offset_, quota_);
    offset_ -= request_.tile_cost();
  }

  // Moves on to the next request that is decoded, looking at 32 at a time.
  DEVICE bool advance(const Problem& problem, const Schedule& schedule) {
    NO_UNROLL
    for (int first = request_.sequence.index + 1; first < problem.batch; first += 32) {
      const int index = first + ptx::lane();
      const bool decoded =
          index < problem.batch && is_decoded(schedule, attention::query_rows(problem, index));
      if (const unsigned found = __ballot_sync(ptx::kAllLanes, decoded)) {
        __syncwarp();
        if (ptx::lane() == 0)
          request_ = request_at<Config>(problem, schedule, first + __ffs(found) - 1), tile_ = 0;
        return true;
      }
    }
    return false;
  }

  int64_t warp_costs_[kWarps];
  Request request_;
  int first_tile_cost_;
  int tile_;
  int offset_;  // of the block's stretch from the start of that tile; negative after the first
  int quota_;
};

}  // namespace attngen::decode
