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

// A threshold, no lower than the given one, that from `least` to `most` keys reach, or all if there are
// fewer. `for_each_key(threshold, f)` calls f, in some thread, with each key that reaches the threshold.
template <class ForEachKey>
DEVICE SortKey radix_select(SortKey threshold, int least, int most, ForEachKey for_each_key) {
  __shared__ int bins[kChoiceThreads];
  __shared__ int digit, ahead_of_digit, through_digit;
  const int mine = kChoiceThreads - 1 - threadIdx.x;  // so that sums run from the best
  SortKey prefix = 0;                                 // the digits found so far
  int ahead = 0;                                      // keys with a greater prefix
  NO_UNROLL
  for (int shift = 64; shift > 0;) {
    const int bits = lesser(shift, kChoiceBits);
    shift -= bits;
    // bins[d] = the number of keys that have the prefix, and d as their next digit
    bins[mine] = 0;
    __syncthreads();
    for_each_key(threshold, [&](SortKey key) {
      if (const SortKey bin = (key - prefix) >> shift; bin < SortKey{1} << bits) atomicAdd(&bins[bin], 1);
    });
    __syncthreads();
    // digit = the greatest d with  ahead + sum bins[d...] >= least
    const int count = bins[mine], through = ahead + block_scan(count).through;
    if (through - count < least && (through >= least || mine == 0))
      digit = mine, ahead_of_digit = through - count, through_digit = through;
    __syncthreads();
    prefix += SortKey(digit) << shift;
    threshold = greater(threshold, prefix);
    ahead = ahead_of_digit;
    if (through_digit <= most) break;
  }
  return threshold;
}

}  // namespace attngen::sample
