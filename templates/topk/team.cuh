// The blocks that share one row: a cluster, or a single block.
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/warp.cuh"
#include "topk/problem.h"

namespace attngen::topk {

struct Team {
  int blocks, member;

  DEVICE void sync() const {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) return ptx::cluster_sync();  // does not wait for blocks that have left
#endif
    __syncthreads();
  }

  // Another member's copy of a variable in shared memory.
  template <class T>
  DEVICE T read(const T& own, int other) const {
#if __CUDA_ARCH__ >= 900
    if (other != member) return *static_cast<const T*>(__cluster_map_shared_rank(&own, other));
#endif
    return own;
  }
};

struct Sums {
  uint32_t before, all;
};

// Over the threads of a block. Two calls on the same `warp_sums` need a barrier between them.
DEVICE Sums block_sums(uint32_t value, uint32_t (&warp_sums)[kWarps]) {
  const int warp = threadIdx.x / kWarpLanes;
  const uint32_t in_warp = ptx::inclusive_sum(value);
  if (ptx::lane() == kWarpLanes - 1) warp_sums[warp] = in_warp;
  __syncthreads();
  const uint32_t sum = warp_sums[ptx::lane()];
  return {__reduce_add_sync(ptx::kAllLanes, ptx::lane() < warp ? sum : 0) + in_warp - value,
          __reduce_add_sync(ptx::kAllLanes, sum)};
}

}  // namespace attngen::topk
