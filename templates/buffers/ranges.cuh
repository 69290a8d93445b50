// Copies ranges whose sizes only the device knows. Each block of a team numbers the windows of the team's
// ranges for itself, and takes an even share of them, so a long range among short ones is still spread over
// the chip.
#pragma once

#include "buffers/move.cuh"
#include "buffers/problem.h"
#include "ptx/warp.cuh"

namespace attngen::buffers {

struct Range {
  char* target;
  const char* source;
  int64_t bytes;
};

// Empty unless it lies within both tensors.
DEVICE Range range_at(const Ranges& ranges, int64_t index) {
  if (index >= ranges.count) return {};
  const int64_t to = ranges.target_offsets.at(index), from = ranges.source_offsets.at(index);
  const int64_t size = ranges.sizes.at(index);
  if (to < 0 || from < 0 || size < 0) return {};
  if (size > ranges.target_elements - to || size > ranges.source_elements - from) return {};
  const int bytes = ranges.element_bytes;
  return {ranges.target + to * bytes, ranges.source + from * bytes, size * bytes};
}

class TeamRanges {
 public:
  DEVICE void list(const Range& own) {
    const int warp = threadIdx.x / kWarpLanes;
    int64_t end = ptx::inclusive_sum(windows_of(own.bytes, uintptr_t(own.target) % kWindowBytes));
    if (ptx::lane() == kWarpLanes - 1) warp_windows_[warp] = end;
    __syncthreads();
    for (int earlier = 0; earlier < warp; ++earlier) end += warp_windows_[earlier];
    ranges_[threadIdx.x] = own;
    starts_[threadIdx.x + 1] = end;
    if (threadIdx.x == 0) starts_[0] = 0;
    __syncthreads();
  }

  DEVICE int64_t window_count() const { return starts_[kThreads]; }

  // `index` is the range of an earlier window, and becomes that of this one.
  DEVICE void load(Move& move, int64_t window, int& index) const {
    if (window >= starts_[index + 1]) {
      index = 0;
      UNROLL
      for (int step = kThreads / 2; step > 0; step /= 2)
        if (starts_[index + step] <= window) index += step;
    }
    const Range& range = ranges_[index];
    move.load(range.target, range.source, range.bytes, window - starts_[index]);
  }

 private:
  Range ranges_[kThreads];
  int64_t starts_[kThreads + 1];
  int64_t warp_windows_[kThreads / kWarpLanes];
};

DEVICE void run(const Ranges& ranges) {
  __shared__ TeamRanges team;
  team.list(range_at(ranges, int64_t{blockIdx.x / ranges.blocks_per_team} * kThreads + threadIdx.x));

  constexpr int64_t kShare = kThreads * kWindowsPerThread;
  const int64_t count = team.window_count();
  int index = 0;
  for (int64_t first = blockIdx.x % ranges.blocks_per_team * kShare + threadIdx.x; first < count;
       first += ranges.blocks_per_team * kShare) {
    Move moves[kWindowsPerThread];
    UNROLL
    for (int turn = 0; turn < kWindowsPerThread; ++turn)
      if (first + turn * kThreads < count) team.load(moves[turn], first + turn * kThreads, index);
    UNROLL
    for (const Move& move : moves) move.store();
  }
}

}  // namespace attngen::buffers
