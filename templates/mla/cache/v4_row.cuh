// Stores and reads the chunks of one row in a packed cache of DeepSeek-V4 or V4.1.
#pragma once

#include "device/channels.cuh"
#include "device/page_map.h"
#include "mla/cache/v4_rows.h"

namespace attngen::mla {

// For a group that kLanes neighbours hold. It is a power of two, so dequantising is exact in 16 bits too.
template <int kLanes>
DEVICE float fp8_group_scale(const Channels& real) {
  float largest = 1e-4f;  // keeps a group of zeros from a scale of 0
  UNROLL
  for (const float value : real.values) largest = fmaxf(largest, fabsf(value));
  largest = ptx::reduce_lanes<kLanes>(largest, [](float a, float b) { return fmaxf(a, b); });
  constexpr uint32_t kMantissa = (1 << 23) - 1;
  return bit_cast<float>((bit_cast<uint32_t>(largest * (1 / E4m3::kLargest)) + kMantissa) & ~kMantissa);
}

DEVICE float from_e4m3(uint32_t code) { return (code & 0x7f) == 0x7f ? NAN : E4m3::decode(code); }

DEVICE Channels from_fp8(uint64_t codes) {
  Channels channels;
  UNROLL
  for (int i = 0; i < Channels::kCount; ++i) channels.values[i] = from_e4m3(codes >> 8 * i & 0xff);
  return channels;
}

DEVICE constexpr int group_chunks(V4Format format) {
  return V4Rows::group_channels(format) / Chunk::kChannels;
}

class V4Row {
 public:
  DEVICE V4Row(const V4Rows& rows, Slot slot)
      : values_(rows.values.at(slot.page, slot.offset, 0)),
        scales_(reinterpret_cast<uint8_t*>(rows.scales.at(slot.page, slot.offset, 0))),
        format_(rows.format) {}

  // The whole warp calls this, with whole groups of chunks in the order of its lanes.
  DEVICE void store(int index, const Channels& exact, bool exists) const {
    const Chunk rounded = exact.to_chunk<Dtype::bf16>();
    const Channels real = Channels::from<Dtype::bf16>(rounded);
    if (format_ == V4Format::fp4) return store_fp4(index, real, exists);
    const float scale = format_ == V4Format::mixed ? fp8_group_scale<group_chunks(V4Format::mixed)>(real)
                                                   : fp8_group_scale<group_chunks(V4Format::fp8)>(real);
    if (!exists) return;
    if (is_bf16(index)) {
      bf16_chunk(index) = rounded;
    } else {
      reinterpret_cast<uint64_t*>(values_)[index] = real.times(__frcp_rn(scale)).to_fp8();
    }
    store_scale(index, is_bf16(index) ? 0 : bit_cast<uint32_t>(scale) >> 23);
  }

  DEVICE Channels read(int index) const {
    if (is_bf16(index)) return Channels::from<Dtype::bf16>(Chunk(bf16_chunk(index)));
    const uint32_t scale = scales_[index >> group_bits()];
    if (format_ != V4Format::fp4)
      return from_fp8(reinterpret_cast<const uint64_t*>(values_)[index]).times(bit_cast<float>(scale << 23));
    const uint32_t codes = reinterpret_cast<const uint32_t*>(values_)[index];
    Channels channels;
    UNROLL
    for (int i = 0; i < Channels::kCount; ++i) channels.values[i] = E2m1::decode(codes >> 4 * i & 15);
    return channels.times(from_e4m3(scale));
  }

 private:
  static constexpr int kMixedFp8Chunks = V4Rows::kMixedFp8Channels / Chunk::kChannels;

  DEVICE int group_bits() const { return __ffs(group_chunks(format_)) - 1; }

  DEVICE bool is_bf16(int index) const { return format_ == V4Format::mixed && index >= kMixedFp8Chunks; }
  DEVICE Chunk& bf16_chunk(int index) const {
    return reinterpret_cast<Chunk*>(values_ + V4Rows::kMixedFp8Channels)[index - kMixedFp8Chunks];
  }

  DEVICE void store_scale(int index, uint32_t byte) const {
    if ((index & (group_chunks(format_) - 1)) == 0) scales_[index >> group_bits()] = uint8_t(byte);
  }

  // scale = e4m3(max |x| / 6), and at least its smallest above 0,   code = e2m1(x / scale)
  DEVICE void store_fp4(int index, Channels real, bool exists) const {
    const float largest = real.largest_magnitude(group_chunks(V4Format::fp4), E2m1::kLargest * 0x1p-9f);
    const uint32_t scale = E4m3::encode(largest / E2m1::kLargest);
    if (!exists) return;
    UNROLL
    for (float& value : real.values) value /= E4m3::decode(scale);
    reinterpret_cast<uint32_t*>(values_)[index] = pack_e2m1(real.values);
    store_scale(index, scale);
  }

  char* values_;
  uint8_t* scales_;
  V4Format format_;
};

}  // namespace attngen::mla
