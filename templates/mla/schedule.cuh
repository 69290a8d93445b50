// Writes a schedule, and finds a block's place in one.
#pragma once

#include "mla/params.h"
#include "ptx/dependent_launch.cuh"
#include "ptx/warp.cuh"

namespace attngen::mla {

template <int kThreads>
DEVICE void write_schedule(const ScheduleParams& params) {
  __shared__ int warp_sums[kThreads / 32];
  ptx::let_next_kernel_start();
  if (threadIdx.x == 0) params.starts[0] = 0;
  int earlier = 0;
  for (int first = 0; first < params.requests; first += kThreads) {
    const int request = first + threadIdx.x;
    int end = ptx::inclusive_sum(request < params.requests ? cost_of(params.kv_lens[request]) : 0);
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

// Likewise.
DEVICE Share find_share(const Params& params, int rows) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  return Share::of(params.schedule, blockIdx.x / params.tiles, blockIdx.x % params.tiles * rows, rows,
                   [&](int at) { return requests_before(params.schedule, at); });
}

}  // namespace attngen::mla
