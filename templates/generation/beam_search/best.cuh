// Finds the few greatest of a block's keys, in order.
#pragma once

#include "device/chunk.h"
#include "device/ptx/warp.cuh"
#include "generation/beam_search/problem.h"
#include "generation/sample/rank.h"

namespace attngen::beam_search {

// Orders by value, and then by falling index. No two are equal. -inf and NaN give kNoKey, which is least.
using Key = sample::Rank;
constexpr Key kNoKey = 0;

DEVICE Key key_of(float value, int index) {
  return value > -INFINITY ? sample::rank_of(sample::level_of(value + 0.f), index) : kNoKey;  // -0 is 0
}
DEVICE int index_of(Key key) { return sample::token_of(key); }
DEVICE float value_of(Key key) { return sample::logit_of(key); }

// Lives in shared memory. The whole block calls its functions.
class Best {
 public:
  // Of the keys `key_at(i)` for i below `size`. Where there are too few, the rest are kNoKey.
  template <class KeyAt>
  DEVICE void find_among(int count, Key* sorted, int size, KeyAt key_at) {
    const auto each = [&](Key, auto visit) {
      for (int i = threadIdx.x; i < size; i += kThreads) visit(key_at(i));
    };
    Key own = kNoKey;
    each(kNoKey, [&](Key key) { own = greater(own, key); });
    find(count, sorted, own, each);
  }

  // `own` is this thread's greatest key, and `each(floor, visit)` visits at least those that reach the floor.
  template <class Each>
  DEVICE void find(int count, Key* sorted, Key own, Each each) {
    // At least `count` keys reach the floor, if there are so many, and seldom many more.
    for (Key floor = floor_of(own, count);; floor = floor_of(kept_[threadIdx.x], count, 0)) {
      if (threadIdx.x == 0) size_ = 0;
      __syncthreads();
      each(floor, [&](Key key) {
        if (key < floor) return;
        if (const int place = atomicAdd(&size_, 1); place < kRoom) kept_[place] = key;
      });
      __syncthreads();
      if (size_ <= kRoom) break;
    }
    sort(count, sorted);
  }

 private:
  static constexpr int kRoom = 2 * kThreads;
  static constexpr int kSlack = 8;
  static_assert(kMaxProposals < kThreads, "a floor from the kept keys must be higher than the one before");

  // A key above kNoKey that from `count` to `count + slack` threads reach, or all that have a key.
  static DEVICE Key floor_of(Key own, int count, int slack = kSlack) {
    Key floor = 0;
    int reaching = __syncthreads_count(own != kNoKey);
    NO_UNROLL
    for (Key bit = Key{1} << 63; bit && reaching > count + slack; bit >>= 1) {
      const int above = __syncthreads_count(own >= (floor | bit));
      if (above >= count) floor |= bit, reaching = above;
    }
    return greater(floor, kNoKey + 1);
  }

  DEVICE void sort(int count, Key* sorted) const {
    const int size = size_;
    for (int i = threadIdx.x; i < greater(size, count); i += kThreads) {
      const Key key = i < size ? kept_[i] : kNoKey;
      int rank = 0;
      for (int other = 0; other < size; ++other) rank += kept_[other] > key;
      if (i >= size) rank = i;
      if (rank < count) sorted[rank] = key;
    }
    __syncthreads();
  }

  Key kept_[kRoom];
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
