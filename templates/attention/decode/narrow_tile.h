// How quantised keys and values lie in shared memory, and in which order ldmatrix deals out their channels.
#pragma once

#include <cstdint>

#include "device/arithmetic.h"
#include "device/options.h"

namespace attngen::decode {

// A SwizzledTile for rows that may be shorter than a slab's 128 bytes, and then share its lines.
template <int kRows, int kRowBytes>
struct NarrowTile {
  static constexpr int kChannels = kRowBytes / 2;  // as copies and ldmatrix count them, of 16 bits
  static constexpr int kBytes = kRows * kRowBytes;
  static_assert(kRowBytes == 32 || kRowBytes == 64 || kRowBytes % 128 == 0);

  HOST_DEVICE static constexpr uint32_t offset(uint32_t row, uint32_t chunk) {
    return advance(0, row, chunk);
  }

  // offset(row + rows, chunk + chunks), given `from` = offset(row, chunk). Neither sum may carry a bit.
  HOST_DEVICE static constexpr uint32_t advance(uint32_t from, uint32_t rows, uint32_t chunks) {
    constexpr uint32_t kPitch = lesser(kRowBytes, 128), kChunks = kPitch / 16;
    return (from ^ (chunks ^ rows * kPitch / 128) % kChunks * 16) +
           (chunks / kChunks * kRows + rows) * kPitch;
  }

  alignas(128) unsigned char bytes[kBytes];
};

// ldmatrix moves units of 16 bits, and a unit holds kPerUnit channels. The first channels of eight units make
// eight columns of a product, their second channels the next eight, and so on.
template <KvDtype kFormat>
struct ChannelOrder {
  static constexpr int kPerUnit = kFormat == KvDtype::same ? 1 : kFormat == KvDtype::nvfp4 ? 4 : 2;
  static constexpr int kPerChunk = 8 * kPerUnit;

  HOST_DEVICE static constexpr int channel(int column) {
    return column / kPerChunk * kPerChunk + column % 8 * kPerUnit + column % kPerChunk / 8;
  }
};

}  // namespace attngen::decode
