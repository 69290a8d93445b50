#pragma once

#include <cstdint>

#include "device/arithmetic.h"

namespace attngen {

constexpr int kSlabChannels = 64, kSlabRowBytes = 128, kChunkChannels = 8;

// Rows of 16-bit channels in shared memory, laid out as TMA and wgmma expect: slabs of 64 channels, in which
// a row's eight 16-byte chunks are permuted by the row number. No access by ldmatrix has a bank conflict
// either.
template <int kRowCount, int kChannelCount>
struct alignas(1024) SwizzledTile {
  static constexpr int kRows = kRowCount, kChannels = kChannelCount;
  static constexpr int kSlabs = ceil_div(kChannels, kSlabChannels);
  static constexpr int kSlabBytes = kRows * kSlabRowBytes;
  static constexpr int kBytes = kSlabs * kSlabBytes;
  static_assert(kRows % 8 == 0);

  HOST_DEVICE static constexpr uint32_t offset(uint32_t row, uint32_t chunk) {
    return chunk / 8 * kSlabBytes + row * kSlabRowBytes + (chunk % 8 ^ row % 8) * 16;
  }

  // offset(row + rows, chunk + chunks), given `from` = offset(row, chunk). `rows` is a multiple of 4, and
  // `chunks` of 8 or of a power of two above `chunk`. Constant distances mostly fold into an instruction's
  // immediate.
  HOST_DEVICE static constexpr uint32_t advance(uint32_t from, uint32_t rows, uint32_t chunks) {
    return (from ^ (chunks % 8 ^ rows % 8) * 16) + chunks / 8 * kSlabBytes + rows * kSlabRowBytes;
  }

  unsigned char bytes[kBytes];
};

}  // namespace attngen
