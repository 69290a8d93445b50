// The blocks that share one row: a cluster, or a single block.
#pragma once

#include "device/ptx/cluster.cuh"
#include "device/ptx/warp.cuh"
#include "indexer/topk/problem.h"

namespace attngen::topk {

struct Team {
  int blocks, member;

  DEVICE bool is_cluster() const { return ptx::kHasClusters && blocks > 1; }

  // A cluster's barrier does not wait for blocks that have left.
  DEVICE void sync() const { is_cluster() ? ptx::cluster_sync() : __syncthreads(); }

  // Over all members' copies of a variable in shared memory.
  template <class T>
  DEVICE T sum(const T& own) const {
    constexpr int kInFlight = 4;
    if (!is_cluster()) return own;
    T sum{};
    NO_UNROLL
    for (int first = 0; first < blocks; first += kInFlight) {
      T parts[kInFlight];
      UNROLL
      for (int i = 0; i < kInFlight; ++i)
        parts[i] = first + i < blocks ? ptx::read_in_block(own, first + i) : T{};
      UNROLL
      for (const T& part : parts) add(sum, part);
    }
    return sum;
  }

 private:
  DEVICE static void add(uint32_t& sum, uint32_t x) { sum += x; }
  DEVICE static void add(uint4& sum, uint4 x) { sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w}; }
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
  const uint32_t sum = ptx::lane() < blockDim.x / kWarpLanes ? warp_sums[ptx::lane()] : 0;
  return {__reduce_add_sync(ptx::kAllLanes, ptx::lane() < warp ? sum : 0) + in_warp - value,
          __reduce_add_sync(ptx::kAllLanes, sum)};
}

}  // namespace attngen::topk
