// Eight neighbouring channels in float32, and the formats that they are stored in. Every conversion rounds
// to nearest even; those to 8 and 4 bits saturate.
#pragma once

#include "device/chunk.h"
#include "device/ptx/numbers.cuh"
#include "device/ptx/warp.cuh"

namespace attngen {

struct Fp4Channels {
  uint32_t codes;
  uint8_t block_scale;
};

struct alignas(16) Channels {
  static constexpr int kCount = Chunk::kChannels;

  float values[kCount];

  template <Dtype kDtype>
  DEVICE static Channels from(const Chunk& chunk) {
    Channels channels;
    UNROLL
    for (int i = 0; i < Chunk::kWords; ++i) {
      const float2 pair = ptx::unpack<kDtype>(chunk.words[i]);
      channels.values[2 * i] = pair.x;
      channels.values[2 * i + 1] = pair.y;
    }
    return channels;
  }

  DEVICE Channels times(float factor) const {
    Channels product;
    UNROLL
    for (int i = 0; i < kCount; ++i) product.values[i] = values[i] * factor;
    return product;
  }

  // Over `lanes` neighbours; the whole warp calls this. Compared as bits, a NaN wins and shows in a scale.
  DEVICE float largest_magnitude(int lanes, float least = 0) const {
    uint32_t largest = bit_cast<uint32_t>(least);
    UNROLL
    for (const float value : values) largest = greater(largest, bit_cast<uint32_t>(value) & INT32_MAX);
    UNROLL
    for (int distance = 1; distance < lanes; distance *= 2)
      largest = greater(largest, __shfl_xor_sync(ptx::kAllLanes, largest, distance));
    return bit_cast<float>(largest);
  }

  template <Dtype kDtype>
  DEVICE Chunk to_chunk() const {
    Chunk chunk;
    UNROLL
    for (int i = 0; i < Chunk::kWords; ++i) {
      chunk.words[i] = ptx::pack<kDtype>(values[2 * i], values[2 * i + 1]);
    }
    return chunk;
  }

  DEVICE uint64_t to_fp8() const {
    uint64_t codes = 0;
    UNROLL
    for (int i = 0; i < kCount; i += 2) codes |= uint64_t{ptx::pack_e4m3(values[i], values[i + 1])} << 8 * i;
    return codes;
  }

  DEVICE uint64_t to_e5m2() const {
    uint64_t codes = 0;
    UNROLL
    for (int i = 0; i < kCount; i += 2) codes |= uint64_t{ptx::pack_e5m2(values[i], values[i + 1])} << 8 * i;
    return codes;
  }

  DEVICE uint64_t to_int8() const {
    uint64_t codes = 0;
    UNROLL
    for (int i = 0; i < kCount; ++i) {
      codes |= uint64_t{uint8_t(clamp(__float2int_rn(values[i]), -INT8_MAX, INT8_MAX))} << 8 * i;
    }
    return codes;
  }

  // The whole warp calls this. Each even lane and the next hold one block, and both get its scale.
  DEVICE Fp4Channels to_nvfp4() const {
    const uint32_t block_scale = E4m3::encode(largest_magnitude(2) * (1 / E2m1::kLargest));
    if (block_scale == 0) return {};
    const float to_code = ptx::rounded_reciprocal(E4m3::decode(block_scale));
    return {pack_e2m1(times(to_code).values), uint8_t(block_scale)};
  }
};

}  // namespace attngen
