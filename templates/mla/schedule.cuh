// Writes a schedule, and finds a block's place in one.
#pragma once

#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/warp.cuh"
#include "mla/params.h"

namespace attngen::mla {

// starts[i] = the sum of the costs of the requests before i
template <int kThreads>
DEVICE void write_schedule(const ScheduleParams& params) {
  __shared__ uint32_t warp_sums[kThreads / 32];
  ptx::let_next_kernel_start();
  if (threadIdx.x == 0) params.starts[0] = 0;
  uint32_t earlier = 0;  // a line that wraps around is not valid, and goes unused
  for (int first = 0; first < params.requests; first += kThreads) {
    const int request = first + threadIdx.x;
    uint32_t end = ptx::inclusive_sum(request < params.requests ? cost_of(params.kv_lens[request]) : 0);
    if (ptx::lane() == 31) warp_sums[threadIdx.x / 32] = end;
    __syncthreads();
    end += earlier;
    for (int warp = 0; warp < kThreads / 32; ++warp) {
      if (warp < threadIdx.x / 32) end += warp_sums[warp];
      earlier += warp_sums[warp];
    }
    if (request < params.requests) params.starts[request + 1] = end;
    __syncthreads();
  }
}

// Whether the teams share the line, rather than are dealt whole requests. The whole block calls this.
DEVICE bool is_stream_k(const Schedule& schedule) {
  if (schedule.deals || !schedule.starts) return !schedule.deals;
  bool is_valid = true;
  NO_UNROLL
  for (int request = threadIdx.x; request < schedule.requests; request += blockDim.x)
    is_valid &= schedule.has_valid_span(request);
  return __syncthreads_and(is_valid);
}

// How many requests end at or before a place on the line. The whole block calls this.
DEVICE int requests_before(const Schedule& schedule, int at) {
  if (!schedule.starts) return lesser(at / schedule.cost, schedule.requests);
  int count = 0;
  NO_UNROLL
  for (int first = 0; first == count && first < schedule.requests; first += blockDim.x) {
    const int request = first + threadIdx.x;
    count += __syncthreads_count(request < schedule.requests && schedule.starts[request + 1] <= at);
  }
  return count;
}

// Packs follow the requests on the line, and only the device knows how many there are.
DEVICE Schedule with_packs(const Params& params) {
  Schedule schedule = params.schedule;
  if (params.problem.has_packs()) schedule.requests += *params.problem.packs.count;
  return schedule;
}

// The whole block calls this.
DEVICE BlockWork find_work(const Params& params, int rows) {
  ptx::follow_previous_kernel();
  const int team = blockIdx.x / params.tiles, first_row = blockIdx.x % params.tiles * rows;
  const Schedule schedule = with_packs(params);
  if (!is_stream_k(schedule)) return BlockWork::dealt(schedule, team, first_row, rows);
  return BlockWork::of_line(schedule, team, first_row, rows,
                            [&](int at) { return requests_before(schedule, at); });
}

}  // namespace attngen::mla
