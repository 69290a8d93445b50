// Sums, maxima and selection over a block of kChoiceThreads. Every thread makes each call and gets the
// result.
#pragma once

#include "device/ptx/cluster.cuh"
#include "generation/sample/spans.cuh"

namespace attngen::sample {

constexpr int kChoiceWarps = kChoiceThreads / kWarpLanes;

DEVICE float warp_sum(float x) {
  UNROLL
  for (int distance = kWarpLanes / 2; distance; distance /= 2)
    x += __shfl_xor_sync(ptx::kAllLanes, x, distance);
  return x;
}

DEVICE int warp_sum(int x) { return __reduce_add_sync(ptx::kAllLanes, x); }

DEVICE uint64_t warp_max(uint64_t x) {
  const uint32_t high = __reduce_max_sync(ptx::kAllLanes, uint32_t(x >> 32));
  return uint64_t{high} << 32 | __reduce_max_sync(ptx::kAllLanes, x >> 32 == high ? uint32_t(x) : 0u);
}

// Lane i gets the value of warp i's last lane, or 0 if there is no such warp.
template <class T>
DEVICE T from_each_warp(T value) {
  __shared__ T values[kChoiceWarps];
  __syncthreads();  // the call before has read them
  if (ptx::lane() == kWarpLanes - 1) values[warp()] = value;
  __syncthreads();
  return ptx::lane() < kChoiceWarps ? values[ptx::lane()] : T{};
}

DEVICE float block_sum(float x) { return warp_sum(from_each_warp(warp_sum(x))); }
DEVICE uint64_t block_max(uint64_t x) { return warp_max(from_each_warp(warp_max(x))); }

// Over the two threads with this index in a cluster of two blocks.
DEVICE float pair_sum(float x) {
  __shared__ float own[kChoiceThreads];
  own[threadIdx.x] = x;
  ptx::cluster_sync();
  const float other = *ptx::in_block(&own[threadIdx.x], ptx::block_rank() ^ 1);
  ptx::cluster_sync();  // before either block writes again, or leaves
  return x + other;
}

template <class T>
struct Sums {
  T through, total;  // up to and with this thread, and of all
};

template <class T>
DEVICE Sums<T> block_scan(T x) {
  const T within = ptx::inclusive_sum(x), of_warp = from_each_warp(within);
  return {warp_sum(ptx::lane() < warp() ? of_warp : T{}) + within, warp_sum(of_warp)};
}

// A floor that from `least` to `most` ranks reach, or all if there are fewer. It is found a digit at a time.
// `for_each_rank(floor, f)` calls f, in some thread, with each rank that reaches the floor.
template <class ForEachRank>
DEVICE Rank select_floor(Rank floor, int least, int most, ForEachRank for_each_rank) {
  __shared__ int bins[kChoiceThreads];
  __shared__ int digit, ahead_of_digit, through_digit;
  const int mine = kChoiceThreads - 1 - threadIdx.x;  // so that sums run from the best
  Rank prefix = 0;
  int ahead = 0;
  NO_UNROLL
  for (int low = 64; low > 0;) {
    const int bits = lesser(low, kChoiceBits);
    low -= bits;
    bins[mine] = 0;
    __syncthreads();
    for_each_rank(floor, [&](Rank rank) {
      if (const Rank bin = (rank - prefix) >> low; bin < Rank{1} << bits) atomicAdd(&bins[bin], 1);
    });
    __syncthreads();
    const int count = bins[mine], through = ahead + block_scan(count).through;
    if (through - count < least && (through >= least || mine == 0))
      digit = mine, ahead_of_digit = through - count, through_digit = through;
    __syncthreads();
    prefix += Rank(digit) << low;
    floor = greater(floor, prefix);
    ahead = ahead_of_digit;
    if (through_digit <= most) break;
  }
  return floor;
}

}  // namespace attngen::sample
