// Top-k, maximum and sum over a block of kThreads.
#pragma once

#include "device/chunk.h"
#include "device/ptx/warp.cuh"
#include "generation/beam_search/problem.h"
#include "generation/sample/sort_key.h"

namespace attngen::beam_search {

using sample::SortKey;
constexpr SortKey kNoKey = 0;  // the least, and that of -inf and NaN

DEVICE SortKey key_of(float value, int index) {
  return value > -INFINITY ? sample::sort_key(value + 0.f, index) : kNoKey;  // -0 is 0
}
DEVICE int index_of(SortKey key) { return sample::token_of(key); }
DEVICE float value_of(SortKey key) { return sample::logit_of(key); }

// Sorts the `count` greatest keys into `sorted`. It lives in shared memory, and the whole block calls it.
class TopK {
 public:
  // Of the keys `key_at(i)` for i below `size`. Where there are too few, the rest are kNoKey.
  template <class KeyAt>
  DEVICE void find_among(int count, SortKey* sorted, int size, KeyAt key_at) {
    const auto for_each_key = [&](SortKey, auto visit) {
      for (int i = threadIdx.x; i < size; i += kThreads) visit(key_at(i));
    };
    SortKey own = kNoKey;
    for_each_key(kNoKey, [&](SortKey key) { own = greater(own, key); });
    find(count, sorted, own, for_each_key);
  }

  // `own` is this thread's greatest key, and `for_each_key(threshold, visit)` skips none that reaches it.
  template <class Each>
  DEVICE void find(int count, SortKey* sorted, SortKey own, Each for_each_key) {
    // At least `count` keys reach the threshold, if there are so many, and seldom many more.
    for (SortKey threshold = threshold_of(own, count);;
         threshold = threshold_of(kept_[threadIdx.x], count, 0)) {
      if (threadIdx.x == 0) size_ = 0;
      __syncthreads();
      for_each_key(threshold, [&](SortKey key) {
        if (key < threshold) return;
        if (const int place = atomicAdd(&size_, 1); place < kCapacity) kept_[place] = key;
      });
      __syncthreads();
      if (size_ <= kCapacity) break;
    }
    sort(count, sorted);
  }

 private:
  static constexpr int kCapacity = 2 * kThreads;
  static constexpr int kSlack = 8;  // sorting this many more is quicker than narrowing them down
  static_assert(kMaxProposals < kThreads,
                "a threshold from the kept keys must be higher than the one before");

  // A key above kNoKey that from `count` to `count + slack` threads reach, or all that have a key.
  static DEVICE SortKey threshold_of(SortKey own, int count, int slack = kSlack) {
    SortKey threshold = 0;
    int reaching = __syncthreads_count(own != kNoKey);
    NO_UNROLL
    for (SortKey bit = SortKey{1} << 63; bit && reaching > count + slack; bit >>= 1) {
      const int above = __syncthreads_count(own >= (threshold | bit));
      if (above >= count) threshold |= bit, reaching = above;
    }
    return greater(threshold, kNoKey + 1);
  }

  DEVICE void sort(int count, SortKey* sorted) const {
    const int size = size_;
    for (int i = threadIdx.x; i < greater(size, count); i += kThreads) {
      const SortKey key = i < size ? kept_[i] : kNoKey;
      int rank = 0;
      for (int other = 0; other < size; ++other) rank += kept_[other] > key;
      if (i >= size) rank = i;
      if (rank < count) sorted[rank] = key;
    }
    __syncthreads();
  }

  SortKey kept_[kCapacity];
  int size_;
};

// Combines a value from each thread, in a fixed order, and gives the result to all.
template <class Combine>
DEVICE float block_reduce(float value, Combine combine) {
  __shared__ float of_warp[kThreads / kWarpLanes];
  UNROLL
  for (int distance = kWarpLanes / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(ptx::kAllLanes, value, distance));
  __syncthreads();
  if (ptx::lane() == 0) of_warp[threadIdx.x / kWarpLanes] = value;
  __syncthreads();
  value = of_warp[0];
  UNROLL
  for (int warp = 1; warp < kThreads / kWarpLanes; ++warp) value = combine(value, of_warp[warp]);
  return value;
}

DEVICE float block_max(float value) {
  return block_reduce(value, [](float a, float b) { return fmaxf(a, b); });
}

DEVICE float block_sum(float value) {
  return block_reduce(value, [](float a, float b) { return a + b; });
}

}  // namespace attngen::beam_search
