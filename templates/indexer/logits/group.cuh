// Thirty-two neighbouring channels of a query or key, and their exact values in bfloat16.
//
// Lane t of a quad takes group t of a row. Its pair i stands in the matrix product where channels 8 i + 2 t
// and 8 i + 2 t + 1 would, for queries and keys alike, so no channel has to change lanes.
#pragma once

#include "device/widen.cuh"
#include "indexer/format.h"

namespace attngen::indexer {

constexpr int kGroupPairs = kGroupChannels / 2;
constexpr uint32_t kFp8Signs = 0x80808080;

template <IndexFormat kFormat>
struct Group {
  static constexpr int kBytes = bytes_of(kFormat, kGroupChannels), kChunks = kBytes / 16;

  uint4 chunks[kChunks];
  uint32_t scales;  // the whole row's

  DEVICE void load(const char* row, int group) {
    UNROLL
    for (int i = 0; i < kChunks; ++i)
      chunks[i] = __ldg(reinterpret_cast<const uint4*>(row + group * kBytes) + i);
  }

  // Of an FP8 row's scale, only the sign is applied. A group past the head size must hold zeros.
  DEVICE void widen(uint32_t (&pairs)[kGroupPairs], int group, int dim) const {
    if constexpr (kFormat == IndexFormat::fp4) {
      const uint32_t exponent = group * kGroupChannels < dim ? scales >> 8 * group & 0xff : 0;
      const uint32_t words[] = {chunks[0].x, chunks[0].y, chunks[0].z, chunks[0].w};
      UNROLL
      for (int i = 0; i < kGroupPairs; ++i)
        pairs[i] = times_power_of_two(from_e2m1(words[i / 4] >> 4 * (i % 4)), exponent);
    } else {
      const uint32_t signs = scales >> 31 ? kFp8Signs : 0;
      UNROLL
      for (int i = 0; i < 2 * kChunks; ++i) {
        const uint4& chunk = chunks[i / 2];
        const uint4 wide = Widen<Dtype::bf16>::bytes<KvDtype::fp8>((i % 2 ? chunk.z : chunk.x) ^ signs,
                                                                   (i % 2 ? chunk.w : chunk.y) ^ signs);
        pairs[4 * i] = wide.x, pairs[4 * i + 1] = wide.y, pairs[4 * i + 2] = wide.z,
                  pairs[4 * i + 3] = wide.w;
      }
    }
  }

 private:
  DEVICE static uint32_t times_power_of_two(uint32_t pair, uint32_t biased_exponent) {
    return ptx::multiply_pairs<Dtype::bf16>(pair, biased_exponent * 0x00800080);
  }

  // The low nibble of each half. One product copies it to where the sign belongs and to where the rest does.
  DEVICE static uint32_t from_e2m1(uint32_t word) {
    return times_power_of_two((word & 0x000f000f) * 0x1040 & 0x81c081c0, 127 + 126);
  }
};

// The keys g and g + 8 of a warp's 16, as the first operand of eight products.
struct KeyFragments {
  static constexpr int kSteps = kGroupPairs / 2;

  uint32_t steps[kSteps][4];

  template <IndexFormat kFormat>
  DEVICE void widen(const Group<kFormat> (&keys)[2], int dim) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      uint32_t pairs[kGroupPairs];
      keys[half].widen(pairs, threadIdx.x % 4, dim);
      UNROLL
      for (int i = 0; i < kGroupPairs; ++i) steps[i / 2][i % 2 * 2 + half] = pairs[i];
    }
  }
};

}  // namespace attngen::indexer
