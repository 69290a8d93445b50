// Copies ranges whose sizes only the device knows. Each block of a team numbers the windows of the team's
// ranges for itself, and takes an even share of them, so a long range among short ones is still spread over
// the chip.
#pragma once

#include "cache/buffers/problem.h"
#include "cache/buffers/window_copy.cuh"
#include "device/ptx/warp.cuh"

namespace attngen::buffers {

struct Range {
  char* target;
  const char* source;
  int64_t bytes;
};

// Empty unless it lies within both tensors. The offsets of an empty one are not in use.
DEVICE Range range_at(const Ranges& ranges, int64_t index, bool reports) {
  if (index >= ranges.count) return {};
  const int64_t to = ranges.target_offsets.at(index), from = ranges.source_offsets.at(index);
  const int64_t size = ranges.sizes.at(index);
  const auto bad = [&](Demand demand, int64_t value) {
    if (reports && size != 0) ranges.alarm.raise(demand, request_of(index), value);
    return Range{};
  };
  // One test, so that the three loads are in flight together.
  const bool size_fits = uint64_t(size) <= uint64_t(lesser(ranges.target_elements, ranges.source_elements));
  const bool source_fits = uint64_t(from) <= ranges.source_elements - uint64_t(size);
  const bool target_fits = uint64_t(to) <= ranges.target_elements - uint64_t(size);
  if (!(size_fits & source_fits & target_fits))
    return !size_fits     ? bad(Demand::range_sizes, size)
           : !source_fits ? bad(Demand::source_offsets, from)
                          : bad(Demand::target_offsets, to);
  const int bytes = ranges.element_bytes;
  return {ranges.target + to * bytes, ranges.source + from * bytes, size * bytes};
}

class TeamRanges {
 public:
  // starts[i] = the number of windows in the ranges before i. The whole block calls this.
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
  DEVICE void load(WindowCopy& copy, int64_t window, int& index) const {
    if (window >= starts_[index + 1]) {
      index = 0;
      UNROLL
      for (int step = kThreads / 2; step > 0; step /= 2)
        if (starts_[index + step] <= window) index += step;
    }
    const Range& range = ranges_[index];
    copy.load(range.target, range.source, range.bytes, window - starts_[index]);
  }

  // Whether this thread's range is written where another range is written, or where one is read.
  DEVICE bool own_overlaps(int index) const {
    const Range &own = ranges_[threadIdx.x], &other = ranges_[index];
    const auto overlaps = [&](const char* start) {
      return start < own.target + own.bytes && own.target < start + other.bytes;
    };
    return own.bytes && other.bytes &&
           (overlaps(other.source) || (index != threadIdx.x && overlaps(other.target)));
  }

 private:
  Range ranges_[kThreads];
  int64_t starts_[kThreads + 1];
  int64_t warp_windows_[kThreads / kWarpLanes];
};

// The blocks of the one team share the comparisons out, from the last, which have the least to copy.
DEVICE void report_overlaps(const Ranges& ranges, const TeamRanges& team) {
  bool overlaps = false;
  for (int index = gridDim.x - 1 - blockIdx.x; index < ranges.count; index += gridDim.x)
    overlaps |= team.own_overlaps(index);
  if (overlaps)
    ranges.alarm.raise(Demand::distinct_ranges, threadIdx.x, ranges.target_offsets.at(threadIdx.x));
}

DEVICE void run(const Ranges& ranges) {
  __shared__ TeamRanges team;
  team.list(range_at(ranges, int64_t{blockIdx.x / ranges.blocks_per_team} * kThreads + threadIdx.x,
                     /*reports=*/blockIdx.x % ranges.blocks_per_team == 0));
  if (ranges.count <= kMostCompared) report_overlaps(ranges, team);

  constexpr int64_t kBlockWindows = kThreads * kWindowsPerThread;
  const int64_t count = team.window_count();
  int index = 0;
  for (int64_t first = blockIdx.x % ranges.blocks_per_team * kBlockWindows + threadIdx.x; first < count;
       first += ranges.blocks_per_team * kBlockWindows) {
    WindowCopy copies[kWindowsPerThread];
    UNROLL
    for (int i = 0; i < kWindowsPerThread; ++i)
      if (first + i * kThreads < count) team.load(copies[i], first + i * kThreads, index);
    UNROLL
    for (const WindowCopy& copy : copies) copy.store();
  }
}

}  // namespace attngen::buffers
