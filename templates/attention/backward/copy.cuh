#pragma once

#include "attention/backward/items.h"
#include "device/ptx/shared.cuh"
#include "device/swizzled_tile.h"

namespace attngen::backward {

// The block starts to copy a tile whose row 0 is at `start`. Other rows than `live`, and further channels,
// become zeros.
template <int kThreads, class Tile>
DEVICE void copy_tile(const Tile& tile, const char* start, int64_t row_stride, Span live, int channels) {
  constexpr int kChunks = Tile::kChannels / kChunkChannels, kAtOnce = kThreads / kChunks;
  static_assert(kThreads % kChunks == 0);
  const int chunk = threadIdx.x % kChunks;
#pragma unroll 2
  for (int row = threadIdx.x / kChunks; row < Tile::kRows; row += kAtOnce) {
    const bool is_wanted = live.first <= row && row < live.end && chunk * kChunkChannels < channels;
    ptx::copy_async(ptx::shared_address(&tile) + Tile::offset(row, chunk),
                    start + row * row_stride + 16 * chunk, is_wanted);
  }
}

}  // namespace attngen::backward
